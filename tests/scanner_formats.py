"""Writers of OME-TIFF, Aperio's JPEG 2000 and NDPI, for the tests and the reading benchmark."""

import re
import struct
from functools import cache
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import tifffile

YCBCR_2000, RGB_2000 = 33003, 33005
_TIFF_TYPES = {"s": 2, "H": 3, "I": 4, "II": 5, "i": 9, "f": 11}


def shrunk(pixels, downsample):
    size = (pixels.shape[1] // downsample, pixels.shape[0] // downsample)
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def write_ome(path, pixels, mpp=0.5, axes="YXS", **options):
    layers = [pixels, shrunk(pixels, 4)]
    layers = [layer if axes == "YXS" else np.moveaxis(layer, -1, 0) for layer in layers]
    stated = (("", 1000 * mpp), ("Unit", "nm"))
    sizes = {f"PhysicalSize{axis}{key}": value for axis in "XY" for key, value in stated}
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(layers[0], subifds=1, metadata={"axes": axes, **sizes}, **options)
        tiff.write(layers[1], subfiletype=1, **options)
    return path


def write_jpeg2000(path, pixels, mpp, levels=(1, 4), kind=RGB_2000, halve_chroma=False, psnr=45):
    """An Aperio slide in tiles of 256 px. Only YCbCr can have its chroma halved."""

    @cache  # a slide of repeated tissue is then quick to write
    def encoded(data):
        tile = np.frombuffer(data, np.uint8).reshape(256, 256, 3)
        if kind == RGB_2000:
            return _codestream(tile, psnr)
        tile = cv2.cvtColor(tile, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]]
        return _with_halved_chroma(tile, psnr) if halve_chroma else _codestream(tile, psnr, False)

    with tifffile.TiffWriter(path) as tiff:
        for layer in (shrunk(pixels, downsample) for downsample in levels):
            rows, columns = (range(0, side, 256) for side in layer.shape[:2])
            padded = cv2.copyMakeBorder(layer, 0, 255, 0, 255, cv2.BORDER_REPLICATE)
            tiles = (padded[y : y + 256, x : x + 256] for y in rows for x in columns)
            tiff.write(
                (encoded(tile.tobytes()) for tile in tiles),
                shape=layer.shape,
                dtype="u1",
                tile=(256, 256),
                compression=kind,
                photometric="rgb",
                description=f"Aperio Image Library\n|MPP = {mpp}",
                metadata=None,
            )
    return path


def _codestream(pixels, psnr, mix_channels=True):
    options = {"codecformat": "j2k", "reversible": False, "resolutions": 5, "mct": mix_channels}
    return imagecodecs.jpeg2k_encode(np.ascontiguousarray(pixels), psnr, **options)


def _with_halved_chroma(tile, psnr):
    """No encoder at hand subsamples, so three grey streams are joined, channel after channel."""
    planes = [tile[..., 0], tile[:, ::2, 1], tile[:, ::2, 2]]
    streams = [_codestream(plane, psnr, False) for plane in planes]
    body = b"".join(stream[stream.index(b"\xff\x93") + 2 : -2] for stream in streams)
    coding = bytearray(streams[0][streams[0].index(b"\xff\x52") : streams[0].index(b"\xff\x90")])
    coding[5] = 4  # packets are ordered by channel first
    size = struct.pack(">HH8IH", 47, 0, *(256, 256, 0, 0) * 2, 3) + bytes([7, 1, 1, *(7, 2, 1) * 2])
    part = struct.pack(">HHIBB", 10, 0, len(body) + 14, 0, 1)
    return b"\xff\x4f\xff\x51%b%b\xff\x90%b\xff\x93%b\xff\xd9" % (size, coding, part, body)


def write_ndpi(path, pixels, mpp, levels=(1, 4), interval_px=256, planes=(0,), quality=90):
    """Each level is one JPEG, with a restart marker every `interval_px` of each 8 rows.

    Focal planes other than 0 hold the negative.
    """
    file, link = bytearray(b"II*\0" + bytes(8)), 4
    for downsample, plane in ((downsample, plane) for downsample in levels for plane in planes):
        layer = shrunk(255 - pixels if plane else pixels, downsample)
        height, width = layer.shape[:2]
        options = {
            cv2.IMWRITE_JPEG_QUALITY: quality,
            cv2.IMWRITE_JPEG_SAMPLING_FACTOR: cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444,
            cv2.IMWRITE_JPEG_RST_INTERVAL: interval_px // downsample // 8,
        }
        flat_options = [number for pair in options.items() for number in pair]
        stream = cv2.imencode(".jpg", layer[..., ::-1], flat_options)[1].tobytes()
        scan = stream.index(b"\xff\xda") + 14
        restarts = re.compile(rb"\xff[\xd0-\xd7]").finditer(stream, scan)
        per_cm = ("II", round(1e6 / mpp / downsample), 100)
        tags = {
            256: ("I", width),
            257: ("I", height),
            258: ("H", 8, 8, 8),
            259: ("H", 7),  # JPEG
            262: ("H", 6),  # YCbCr
            271: ("s", *(bytes([letter]) for letter in b"Hamamatsu\0")),
            273: ("I", len(file)),
            277: ("H", 3),
            278: ("I", height),
            279: ("I", len(stream)),
            282: per_cm,
            283: per_cm,
            296: ("H", 3),
            65420: ("I", 1),
            65421: ("f", 10 / mpp / downsample),  # the lens
            65424: ("i", plane),
            65426: ("I", scan, *(restart.end() for restart in restarts)),
        }
        file += stream
        link = _append_directory(file, link, tags)
    Path(path).write_bytes(file)
    return path


def _append_directory(file, link, tags):
    """NDPI's links have 64 bits, and the high half of each value follows its directory."""
    entries = b""
    for code, (kind, *values) in tags.items():
        count = len(values) // len(kind)
        value = struct.pack("<" + kind * count, *values)
        if len(value) > 4:
            file += value
            value = struct.pack("<I", len(file) - len(value))
        entries += struct.pack("<HHI4s", code, _TIFF_TYPES[kind], count, value)
    struct.pack_into("<Q", file, link, len(file))
    file += struct.pack("<H", len(tags)) + entries + bytes(8 + 4 * len(tags))
    return len(file) - 8 - 4 * len(tags)
