import gzip
import threading
import time

import pytest

from tests.making import contents, encoded, image, manifest, put, reasons, refusal, shard, stored
from tests.servers import free_ports
from tests.web import serving
from tiger_gan.pipeline.data import download
from tiger_gan.pipeline.data.sources import lists

JPEG = encoded(image(1000), "JPEG")


def fetch(tmp_path, listing, *flags):
    return shard(put(tmp_path, {"list.tsv": listing}) / "list.tsv", tmp_path / "out", "--allow_private", *flags)


def numbered(count):
    return [f"{n}.jpg" for n in range(count)]


def moved(to):
    return lambda request: request.answer(b"", 302, {"Location": to})


def tagged(rules):
    return lambda request: request.answer(JPEG, headers={"X-Robots-Tag": rules})


def drip(request):
    request.answer(JPEG, sent=0)
    for byte in JPEG:
        request.wfile.write(bytes([byte]))
        time.sleep(0.05)


def test_every_link_is_a_sample_or_has_its_reason_and_only_passing_faults_are_tried_again(web, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "MAX_BYTES", 50_000)
    bad = {
        "gone": (404, "HTTP 404", 1),
        "forbidden": (403, "HTTP 403", 1),
        "busy": (503, "HTTP 503", 3),
        "later": (lambda r: r.answer(b"", 429, {"Retry-After": 3600}), "HTTP 429", 1),
        "page": (b"<html>Sorry</html>", "broken picture", 1),
        "tiny": (encoded(image(0, (20, 20))), "too small", 1),
        "cut": (lambda r: r.answer(JPEG, sent=100), "connection failed", 3),
        "huge": (bytes(60_000), "too large", 1),
        "endless": (lambda r: r.answer(bytes(60_000), headers={"Content-Length": None}, sent=60_000), "too large", 1),
        "bomb": (lambda r: r.answer(gzip.compress(bytes(10**6)), headers={"Content-Encoding": "gzip"}), "too large", 1),
        "drip": (drip, "timed out", 1),
        "stall": (lambda r: time.sleep(4), "timed out", 3),
        "noai": (tagged("nofollow, NoAI"), "opted out", 1),
        "loop": (moved("/loop"), "too many redirects", 6),
        "file": (moved("file:///picture.jpg"), "bad URL", 1),
    }
    good = {
        "flaky": lambda r: r.answer(JPEG, 200 if web.asked.count("/flaky") > 2 else 500),
        "moved": moved("7.jpg"),
        "other": tagged("otherbot: noindex, noai"),
        "a%2Fb,c?q=%7E%3D": JPEG,
    }
    web.pages = {f"/{name}": page for name, page in (good | {name: case[0] for name, case in bad.items()}).items()}
    odd = {f"ftp://127.0.0.1:{web.server_port}/1.jpg": "bad URL", "http://[": "bad URL", "photo.jpg": "bad URL"}
    listing = web.listing([*bad, *good]) + "".join(f"{url}\ta caption\n" for url in odd) + f"{web.url}/9.jpg\t \n"
    out = fetch(tmp_path, listing, "--deadline", 2)
    expected = {f"{web.url}/{name}": case[1] for name, case in bad.items()}
    assert reasons(out) == expected | odd | {f"{web.url}/9.jpg": "no caption"}
    assert stored(out) == [(f"{web.url}/{name}", [f"caption of {name}"]) for name in good]
    once = {f"/{name}": 1 for name in [*good, "7.jpg"]}
    assert web.take_asked() == {f"/{name}": case[2] for name, case in bad.items()} | once | {"/flaky": 3}


def test_a_connection_that_was_asked_to_close_is_not_used_again(web, tmp_path):
    ports = []

    def slow_to_hang_up(request):
        ports.append(request.client_address[1])
        moved("/picture")(request) if request.path == "/link" else request.answer(JPEG)
        request.close_connection = False

    web.pages = dict.fromkeys(["/link", "/picture"], slow_to_hang_up)
    assert manifest(fetch(tmp_path, web.listing(["link"])))["samples"] == 1
    assert len(set(ports)) == len(ports) == 2


@pytest.mark.parametrize(
    ("headers", "out"),
    [
        (["noimageai"], True),
        (["none"], True),
        (["nofollow", "Tiger-GAN: noindex"], True),
        (["unavailable_after: Wed, 03 Nov 2100 15:00:00 GMT, noimageindex"], True),
        (["otherbot: nofollow", "noai"], True),
        (["max-image-preview: none"], False),
        (["otherbot: noai", "all"], False),
    ],
)
def test_opt_outs_are_read_as_search_engines_do(headers, out):
    assert download.opts_out(headers) == out


def test_only_public_addresses_are_public():
    private = (
        "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1 255.255.255.255 ::1 ::"
    )
    private += " fe80::1%1 fd00::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1::"
    assert [address for address in private.split() if download.is_public(address)] == []
    assert all(map(download.is_public, ["8.8.8.8", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::808:808"]))


def test_a_private_address_is_never_contacted_however_it_is_spelt_until_it_is_allowed(web, tmp_path):
    hosts = ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "127.1", "[::ffff:127.0.0.1]", "a:b@127.0.0.1"]
    listing = "".join(f"http://{host}:{web.server_port}/{n}.jpg\tcaption\n" for n, host in enumerate(hosts))
    put(tmp_path, {"list.tsv": listing})
    assert "give --allow_private" in refusal("shard", tmp_path / "list.tsv", tmp_path / "out", "--size", 64)
    assert web.asked == []
    assert stored(fetch(tmp_path, listing))[0] == (f"{web.url}/0.jpg", ["caption"])


def test_a_redirect_to_a_private_address_is_refused(web, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "is_public", "127.0.0.1".__eq__)
    with serving("127.0.0.2") as inside:
        web.pages["/in"] = moved(f"{inside.url}/1.jpg")
        out = shard(put(tmp_path, {"list": web.listing(["in", "2.jpg"])}) / "list", tmp_path / "out")
    assert (reasons(out), inside.asked) == ({f"{web.url}/in": "private address"}, [])


@pytest.mark.parametrize(
    ("rows", "limit"),
    [(24, 5), (6, 2), pytest.param(3, 2, marks=pytest.mark.ray)],
    ids=["one task", "on threads", "on Ray"],
)
def test_a_host_gets_its_limit_of_connections_and_no_more(web, tmp_path, monkeypatch, rows, limit):
    monkeypatch.setattr(lists, "PART_ROWS", rows)
    now, most, lock = [], [], threading.Lock()

    def slow(request):
        with lock:
            now.append(1), most.append(len(now))
        time.sleep(0.15)
        now.pop()
        request.answer(b"", 404)

    web.pages = {f"/{name}": slow for name in numbered(24)[1:]}
    fetch(tmp_path, web.listing(numbered(24)), "--per_host", limit)
    assert max(most) == limit or (rows == 3 and max(most) == 1)  # Ray's second worker may start too late


def test_a_host_that_never_answers_is_given_up(web, tmp_path):
    web.pages = {f"/{name}": lambda request: time.sleep(1) for name in numbered(100)}
    with serving("127.0.0.2") as other:
        out = fetch(tmp_path, web.listing(numbered(100)) + other.listing(["1.jpg"]), "--per_host", 2, "--deadline", 0.9)
    assert manifest(out)["rejected"] == {"timed out": 100}
    assert len(web.asked) <= 10


def test_after_an_outage_a_rerun_fetches_only_what_failed_and_changes_no_shard(web, tmp_path, monkeypatch, no_ray):
    monkeypatch.setattr(lists, "PART_ROWS", 4)
    web.pages = {f"/{n}.jpg": 503 for n in (1, 4, 5, 6, 7, 9)} | {"/2.jpg": 404}
    closed = f"http://127.0.0.1:{free_ports(1)[0]}/1.jpg"
    listing = web.listing(numbered(11)) + f"{closed}\tcaption\n"
    out = fetch(tmp_path, listing)
    assert manifest(out)["rejected"] == {"HTTP 404": 1, "HTTP 503": 6, "connection failed": 1}
    tars = {name: data for name, data in contents(out).items() if name.endswith((".tar", ".idx"))}
    web.take_asked()
    web.pages = {"/2.jpg": 404, "/5.jpg": 410, "/9.jpg": 503}
    assert len(stored(fetch(tmp_path, listing))) == 8
    assert set(web.take_asked()) == {f"/{n}.jpg" for n in (1, 4, 5, 6, 7, 9)}
    web.pages = {}
    expected = {f"{web.url}/2.jpg": "HTTP 404", f"{web.url}/5.jpg": "HTTP 410", closed: "connection failed"}
    assert reasons(fetch(tmp_path, listing)) == expected
    assert web.take_asked() == {"/9.jpg": 1}
    assert sorted(stored(out)) == sorted((f"{web.url}/{n}.jpg", [f"caption of {n}.jpg"]) for n in {*range(11)} - {2, 5})
    assert contents(out).items() > tars.items()


def test_a_collapse_in_yield_stops_the_job_until_it_is_over(web, tmp_path):
    web.pages = {f"/{name}": 503 for name in numbered(200)[30:]}
    put(tmp_path, {"list.tsv": web.listing(numbered(200))})
    command = ("shard", tmp_path / "list.tsv", tmp_path / "out", "--allow_private", "--size", 64)
    for _ in range(2):
        assert "30 of 200 links gave an image, under 20% (rejected: 170 HTTP 503)" in refusal(*command)
        assert not (tmp_path / "out/manifest.json").exists()
    web.pages, web.asked = {}, []
    assert len(stored(fetch(tmp_path, web.listing(numbered(200))))) == 200
    assert len(web.asked) == 170


@pytest.mark.ray
def test_a_collapse_stops_a_long_list_early(web, tmp_path, monkeypatch):
    monkeypatch.setattr(lists, "PART_ROWS", 200)
    put(tmp_path, {"list.tsv": web.listing(f"dead{n}" for n in range(100_000))})
    assert "has collapsed" in refusal("shard", tmp_path / "list.tsv", tmp_path / "out", "--allow_private")
    assert len(web.asked) < 50_000


def test_tokens_in_addresses_are_used_and_never_stored_or_printed(web, tmp_path):
    web.pages = {"/a?id=1&X-Amz-Signature=hush": JPEG, "/l.csv?token=hush": b"one,two\n"}
    listing = f"{web.url}/a?id=1&X-Amz-Signature=hush\tx\nhttp://me:hush@127.0.0.1:{web.server_port}/b?token=hush\ty\n"
    out = fetch(tmp_path, listing)
    assert stored(out) == [(f"{web.url}/a?id=1&X-Amz-Signature=***", ["x"])]
    assert [name for name, data in contents(out).items() if b"hush" in data] == []
    for name in ("l.csv", "gone.tar"):
        assert f"{name}?token=***" in refusal("shard", f"{web.url}/{name}?token=hush", tmp_path / "other")


def test_a_long_response_header_is_no_failure(web, tmp_path):
    web.pages["/a"] = lambda request: request.answer(JPEG, headers={"Content-Security-Policy": "x" * 20_000})
    assert reasons(fetch(tmp_path, web.listing(["a"]))) == {}
