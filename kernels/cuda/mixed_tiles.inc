MixedTile{16, 128, 5, 2}, MixedTile{16, 128, 3, 3}, MixedTile{64, 128, 3, 2}, MixedTile{128, 128, 4, 1}, MixedTile{128, 256, 3, 1},
