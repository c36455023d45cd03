import io
import sys

import imageio.v3 as imageio
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.tensorboard import SummaryWriter

from accel_trainer import AccelTrainerError, Tracker
from accel_trainer.tracking import image_grid, save_image_grid, save_video_grid, video_grid
from tests.tracking.readers import events


def fading_videos():
    """Three videos of four frames, each frame brighter than the last."""
    return torch.linspace(0, 1, 4).view(1, 1, 4, 1, 1).expand(3, 3, 4, 15, 17)


def test_images_fill_the_rows_in_order():
    grid = image_grid(torch.tensor([0.2, 0.4, 1.0]).view(3, 1, 1, 1), columns=2)
    assert grid.shape == (4, 4, 3)
    assert grid[::3, ::3, 1].tolist() == [[51, 102], [255, 0]]


def test_every_range_and_type_gives_the_same_picture():
    pixels = torch.randint(256, (2, 3, 2, 4, 5), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    unit = (pixels / 255).requires_grad_()
    expected = video_grid(pixels)
    assert np.array_equal(expected[:, :, :5], pixels[0].permute(1, 2, 3, 0))
    for grid in video_grid(unit), video_grid(unit.double() * 2 - 1), video_grid(unit * 9, value_range=(0, 9)):
        assert np.array_equal(grid, expected)
    odd = torch.tensor([-0.01, torch.nan, 7], dtype=torch.bfloat16).view(1, 3, 1, 1)
    assert image_grid(odd).tolist() == [[[0, 0, 255]]]


def test_arrays_and_lists_give_the_picture_of_a_tensor():
    videos = torch.rand(2, 3, 2, 4, 5, generator=torch.Generator().manual_seed(0))
    for grid, pixels in (video_grid, videos), (image_grid, videos[:, :, 0]), (image_grid, (videos[:, :, 0] * 9).byte()):
        for form in pixels.numpy(), list(pixels), tuple(pixels.numpy()), pixels.flip(0).numpy()[::-1]:
            assert np.array_equal(grid(form), grid(pixels))
    assert np.array_equal(video_grid(videos.tolist()), video_grid(videos))


def test_files_hold_the_frames_at_the_rate_asked_for(tmp_path):
    save_video_grid(fading_videos(), "new/a.gif", columns=3, fps=5)
    with Image.open("new/a.gif") as gif:
        assert (gif.n_frames, gif.size, gif.info["duration"]) == (4, (55, 15), 200)
    save_video_grid(fading_videos(), "a.mp4", columns=3, fps=5)
    frames = imageio.imread("a.mp4", plugin="FFMPEG")
    assert frames.shape == (4, 16, 56, 3)
    assert frames[:, 7, 7, 0].tolist() == pytest.approx([0, 85, 170, 255], abs=8)
    assert imageio.immeta("a.mp4", plugin="FFMPEG")["fps"] == 5


def test_pictures_reach_tensorboard_and_files():
    images = fading_videos()[:, :, 2]
    with SummaryWriter("board") as writer:
        tracker = Tracker(writer, step=7)
        tracker.log_images("stills", images, columns=1, path="stills.png")
        tracker.log_videos("films", fading_videos(), fps=10, path="films.gif")
    (still,), (film,) = events("board").Images("stills"), events("board").Images("films")
    assert still.step == film.step == 7
    assert np.array_equal(imageio.imread(still.encoded_image_string), image_grid(images, 1))
    assert np.array_equal(imageio.imread("stills.png"), image_grid(images, 1))
    assert Image.open(io.BytesIO(film.encoded_image_string)).n_frames == len(imageio.imread("films.gif")) == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: image_grid(torch.zeros(2, 8, 8, 3)), "batch, channels, height, width"),
        (lambda: image_grid([Image.new("RGB", (8, 8))]), "channels come last"),
        (lambda: image_grid([torch.zeros(3, 8, 8), torch.zeros(3, 4, 4)]), "one shape"),
        (lambda: image_grid([]), "batch, channels"),
        (lambda: image_grid("cat.png"), "not str"),
        (lambda: image_grid([None]), "not NoneType"),
        (lambda: video_grid(torch.zeros(2, 3, 8, 8)), "time"),
        (lambda: video_grid(fading_videos(), columns=0), "1 column"),
        (lambda: save_video_grid(fading_videos(), "a.avi"), ".gif, .mp4"),
        (lambda: save_video_grid(fading_videos(), "a.gif", fps=0), "fps"),
        (lambda: Tracker().log_videos("films", fading_videos()), "nowhere to go"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(AccelTrainerError, match=message):
        call()


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio.v3", None)
    with pytest.raises(AccelTrainerError, match=r"accel-trainer\[media\]"):
        save_image_grid(torch.zeros(1, 1, 2, 2), "a.png")
