from meshwright.tools.tables import format_table


def test_cells_stay_text_on_one_line_whatever_the_terminal(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "20")
    long = " ".join(["word"] * 100)
    rows = [("[bold]a[/x]", "1", ":smile:"), ("数据", "100", long), ("a\nb\x1b", "", "")]
    assert format_table(rows, right=[1]).split("\n") == [
        "[bold]a[/x]    1  :smile:",
        f"数据         100  {long}",
        "a?b?",
    ]
