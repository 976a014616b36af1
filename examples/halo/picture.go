package main

import (
	"bytes"
	"image"
	"image/color"
	"image/png"
	"os"
	"slices"
)

// writePNG draws the plate from black through red and yellow to white, which
// is its hottest cell.
func writePNG(path string, plate []float64, size int) error {
	palette := make(color.Palette, 256)
	for i := range palette {
		channel := func(from int) uint8 { return uint8(min(max(3*i-from, 0), 255)) }
		palette[i] = color.RGBA{channel(0), channel(255), channel(510), 255}
	}
	picture := image.NewPaletted(image.Rect(0, 0, size, size), palette)
	if hottest := slices.Max(plate); hottest > 0 {
		for i, heat := range plate {
			picture.Pix[i] = uint8(heat / hottest * 255)
		}
	}
	var encoded bytes.Buffer
	if err := png.Encode(&encoded, picture); err != nil {
		return err
	}
	return os.WriteFile(path, encoded.Bytes(), 0o644)
}
