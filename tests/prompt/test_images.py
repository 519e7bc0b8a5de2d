"""Reading image files, and fetching them from a server of our own on loopback."""

import base64
import io
import struct
import threading
import time
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

from endpoint.errors import RequestError
from endpoint.prompt import download
from endpoint.prompt.images import read_image
from endpoint.settings import Settings
from tests.pictures import file_of

RED = PIL.Image.new("RGB", (8, 6), "red")
PNG = file_of(RED)
BASE64 = base64.b64encode(PNG).decode()


def read(source, **settings):
    return read_image(source, "images[0]", Settings(**settings))


@pytest.mark.parametrize(
    "source",
    [
        RED,
        PNG,
        BASE64,
        f" data:image/png;base64,{BASE64}\n",
        f"DATA:image/jpeg;BASE64,{BASE64}",
        base64.encodebytes(PNG).decode(),
        base64.urlsafe_b64encode(PNG).decode().rstrip("="),
        *(file_of(RED, format) for format in ("JPEG", "WEBP", "GIF")),
        file_of(RED.convert("CMYK"), "JPEG"),
        file_of(RED.convert("P")),
        file_of(RED.convert("RGBA")),
    ],
    ids=range(13),
)
def test_every_form_gives_the_same_pixels(source):
    image = read(source)
    assert (image.mode, image.size) == ("RGB", (8, 6))
    assert image.getpixel((3, 3)) == pytest.approx((255, 0, 0), abs=4)


@pytest.mark.parametrize(
    ("source", "grey"),
    [
        (file_of(PIL.Image.new("L", (2, 2), 77)), 77),
        (file_of(PIL.Image.new("1", (2, 2), 1)), 255),
        (file_of(PIL.Image.new("RGBA", (2, 2), (0, 0, 0, 0))), 255),
        (file_of(PIL.Image.new("LA", (2, 2), (0, 128))), 127),
        (file_of(PIL.Image.new("P", (2, 2), 0), transparency=0), 255),
        (PIL.Image.new("F", (2, 2), 0.2), 51),
    ],
    ids=["grey", "bilevel", "clear", "half clear", "clear palette", "float"],
)
def test_grey_stays_grey_and_transparency_is_over_white(source, grey):
    assert read(source).getpixel((0, 0)) == (grey,) * 3


def test_a_16_bit_depth_map_is_scaled_and_not_clipped():
    depths = PIL.Image.fromarray(np.array([[0, 2570, 32896, 65535]], dtype=np.uint16))
    for source in (depths, file_of(depths), depths.convert("I")):
        assert np.asarray(read(source))[0, :, 0].tolist() == [0, 10, 128, 255]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_rotation_is_applied(format):
    image = PIL.Image.new("RGB", (32, 16), "black")
    image.paste("white", (0, 0, 16, 16))
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    upright = read(file_of(image, format, exif=exif))
    assert upright.size == (16, 32)
    assert upright.getpixel((8, 4))[0] > 240 > 15 > upright.getpixel((8, 28))[0]


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_turns_as_pillow_does(orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    file = file_of(PIL.Image.frombytes("RGB", (3, 2), bytes(range(18))), exif=exif)
    assert np.array_equal(read(file), PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(file))))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_damaged_exif_does_not_spoil_a_picture(format):
    assert read(file_of(RED, format, exif=b"Exif\0\0junkjunk")).size == (8, 6)
    turned, resolution_as_text = (0x0112, 3, 1, b"\6"), (0x011A, 2, 3, b"72")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (turned, resolution_as_text))
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert read(file_of(RED, format, exif=exif)).size == (6, 8)


def test_32_bit_values_are_not_clipped():
    depths = PIL.Image.fromarray(np.array([[0, 100_000, 500_000]], dtype=np.int32))
    assert np.asarray(read(depths))[0, :, 0].tolist() == [0, 51, 255]


def claiming(side):
    header = b"IHDR" + struct.pack(">II", side, side) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("source", "settings", "cause"),
    [
        (BASE64, {"max_image_bytes": len(PNG) - 1}, f"{len(PNG)} bytes and max_image_bytes"),
        (PNG, {"max_image_bytes": len(PNG) - 1}, "max_image_bytes"),
        (RED, {"max_image_pixels": 47}, "8 x 6 pixels and max_image_pixels is 47"),
        (claiming(7000), {}, "7000 x 7000 pixels"),
        (claiming(100_000), {}, "max_image_pixels"),
        (PNG[:50], {}, "corrupt"),
        (b"hello", {}, "corrupt"),
        ("", {}, "corrupt"),
        (file_of(RED, "TIFF"), {}, "PNG, JPEG"),
        ("no such *", {}, "not valid base64"),
        ("é", {}, "not valid base64"),
        ("data:image/svg+xml,<svg/>", {}, "without base64"),
        (7, {}, "cannot be 7"),
    ],
    ids=range(13),
)
def test_a_bad_image_names_its_cause(source, settings, cause):
    with pytest.raises(RequestError, match=rf"images\[0\]: .*{cause}"):
        read(source, **settings)


def test_an_image_just_at_the_limits_is_read():
    assert read(BASE64, max_image_bytes=len(PNG), max_image_pixels=48).size == (8, 6)


def test_a_file_is_never_opened(tmp_path):
    (path := tmp_path / "red.png").write_bytes(PNG)
    for source in (path, str(path), path.as_uri()):
        with pytest.raises(RequestError):
            read(source)


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        kind, _, target = self.path[1:].partition("?")
        self.send_response({"to": 302, "loop": 302, "missing": 404}.get(kind, 200))
        self.send_header("Location", target or self.path)
        self.end_headers()
        with suppress(OSError):
            for _ in range(40 if kind == "slow" else 0):
                self.wfile.write(b"x")
                time.sleep(0.05)
            self.wfile.write(PNG)

    def log_message(self, *args):
        pass


@pytest.fixture
def hosts():
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Host) for _ in range(2)]
    for server in servers:
        server.asked, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


def test_only_listed_hosts_are_asked(hosts):
    listed, other = hosts
    with pytest.raises(RequestError, match="fetching is off"):
        read(f"http://{listed.host}/a.png")
    assert listed.asked == []
    for url in (
        f"http://{other.host}/a.png",
        f"http://{listed.host}@{other.host}/a.png",
        f"http://{listed.host}/to?http://{other.host}/a.png",
        f"http://{listed.host}/to?ftp://{listed.host}/a.png",
    ):
        with pytest.raises(RequestError, match="not in image_hosts"):
            read(url, image_hosts=(listed.host,))
    assert other.asked == []
    assert read(f"http://{listed.host}/to?/a.png", image_hosts=(listed.host,)).size == (8, 6)
    assert read(f"http://{listed.host}/to?http://{other.host}/a.png", image_hosts=("127.0.0.1",)).size == (
        8,
        6,
    )


@pytest.mark.parametrize(
    ("path", "cause"),
    [("missing", "HTTP 404"), ("loop", "redirects"), ("slow", "took over"), ("a", "max_image_bytes")],
)
def test_a_failed_fetch_names_its_cause_but_not_the_url(hosts, monkeypatch, path, cause):
    monkeypatch.setattr(download, "_SECONDS", 0.5 if path == "slow" else 10)
    with pytest.raises(RequestError, match=cause) as refusal:
        read(f"http://{hosts[0].host}/{path}#secret", image_hosts=(hosts[0].host,), max_image_bytes=50)
    assert "secret" not in str(refusal.value)
