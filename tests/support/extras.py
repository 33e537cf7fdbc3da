"""Marks for the extras that the `dev` extra leaves out on some Pythons."""

import sys

import pytest

needs_box2d = pytest.mark.skipif(sys.version_info >= (3, 14), reason="Box2D has no wheel")
needs_dmc = pytest.mark.skipif(sys.version_info >= (3, 13), reason="dm_control's labmaze has no wheel")
needs_envpool = pytest.mark.skipif(sys.version_info < (3, 11), reason="envpool has no wheel")
needs_ray = pytest.mark.skipif(sys.version_info < (3, 11), reason="Ray has no wheel")
needs_raw_pictures = pytest.mark.skipif(sys.version_info < (3, 11), reason="Minari 0.5.3 has only JPEG")
