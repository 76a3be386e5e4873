import pytest

from agent_torch.downloads.progress import Progress, size_text


def run(seconds, report):
    """A download of 2 GB at an even pace, with a message half way."""
    now = [0]
    progress = Progress(report, clock=lambda: now[0])
    progress.begin("torch", 0, 2 * 10**9)
    for now[0] in range(1, seconds + 1):
        progress.advance("torch", 2 * 10**9 // seconds)
        if now[0] == seconds // 2:
            progress.say("half way")
    progress.finish()


def test_a_log_gets_a_few_plain_lines_even_from_a_download_of_an_hour(capsys):
    lines = []
    run(4000, lines.append)
    assert lines[0] == "downloading: 0% of 2.0 GB, 500 kB/s"
    assert lines[-1] == "downloaded 2.0 GB in 4000 s"
    assert len(lines) == 9
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("size", "text"), [(0, "0 kB"), (999_600, "1 MB"), (797_200_000, "797 MB"), (999_900_000, "1.0 GB")]
)
def test_sizes_are_decimal(size, text):
    assert size_text(size) == text
