package main

import (
	"bytes"
	"context"
	"image/png"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/meshtest"
)

func plateOn(t *testing.T, ranks, size, steps int) (plate []float64) {
	meshtest.Run(t, ranks, func(ctx context.Context, c *client.Comm) error {
		result, err := simulate(ctx, c, size, steps)
		if c.Rank() == 0 {
			plate = result
		}
		return err
	})
	return plate
}

func TestAnyGridGivesThePlateOfOneRank(t *testing.T) {
	for _, size := range []int{7, 37} { // tiles of a single row, and uneven ones
		want := plateOn(t, 1, size, 40)
		for _, ranks := range []int{2, 6, 7, 9} {
			if !slices.Equal(plateOn(t, ranks, size, 40), want) {
				t.Errorf("a plate of size %d differs on %d ranks", size, ranks)
			}
		}
	}
}

func TestAStepAveragesEachCellWithItsNeighbors(t *testing.T) {
	const size = 20
	before, after := plateOn(t, 1, size, 3), plateOn(t, 1, size, 4)
	at := func(y, x int) float64 {
		if min(y, x) < 0 || max(y, x) >= size {
			return 0
		}
		return before[y*size+x]
	}
	for i, got := range after {
		y, x := i/size, i%size
		if want := (at(y, x) + at(y-1, x) + at(y+1, x) + at(y, x-1) + at(y, x+1)) / 5; got != want {
			t.Fatalf("cell (%d, %d) is %v, want %v", y, x, got, want)
		}
	}
	if slices.Max(after) == 0 {
		t.Error("the plate is cold")
	}
}

func TestTheProgramWritesAPictureOrSaysWhatToChange(t *testing.T) {
	out := filepath.Join(t.TempDir(), "heat.png")
	if err := run(t.Context(), 32, 5, out); err != nil {
		t.Fatal(err)
	}
	encoded, err := os.ReadFile(out)
	if err != nil {
		t.Fatal(err)
	}
	if picture, err := png.Decode(bytes.NewReader(encoded)); err != nil || picture.Bounds().Dx() != 32 {
		t.Errorf("want a picture 32 wide, got error %v", err)
	}
	for flag, err := range map[string]error{
		"-size":  run(t.Context(), 0, 5, out),
		"-steps": run(t.Context(), 32, -1, out),
		"-out":   run(t.Context(), 32, 5, filepath.Dir(out)),
	} {
		if err == nil || !strings.Contains(err.Error(), flag) {
			t.Errorf("want an error about %s, got %v", flag, err)
		}
	}
}
