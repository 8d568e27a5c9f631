from pathlib import Path


def sub(path, *pairs):
    p = Path(path)
    t = p.read_text()
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert t.count(old) == 1, (path, t.count(old), old[:80])
        t = t.replace(old, new)
    p.write_text(t)


def between(path, start, end, new):
    p = Path(path)
    t = p.read_text()
    assert t.count(start) == 1, (path, t.count(start), start)
    a = t.index(start)
    b = t.index(end, a) if end else len(t)
    p.write_text(t[:a] + new + t[b:])
