// Halo simulates heat spreading through a square plate and draws the result.
//
// Each rank owns a tile of the plate. In every step it exchanges the tile's edges
// with its four neighbors, and updates the interior while they travel.
//
//	rankmesh run -n 4 -- go run ./examples/halo
//
// The picture is the same for any number of ranks.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"

	"github.com/rankmesh/rankmesh/client"
)

func main() {
	log.SetFlags(0)
	size := flag.Int("size", 384, "cells along each side of the plate")
	steps := flag.Int("steps", 2000, "time steps")
	out := flag.String("out", "heat.png", "the picture that rank 0 writes")
	flag.Parse()
	if err := run(context.Background(), *size, *steps, *out); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, size, steps int, out string) (err error) {
	world, err := client.Join(ctx, client.Config{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, world.Close()) }()

	plate, err := simulate(ctx, world, size, steps)
	if err != nil || world.Rank() != 0 {
		return err
	}
	if err := writePNG(out, plate, size); err != nil {
		return fmt.Errorf("%w; choose another file with -out", err)
	}
	fmt.Printf("wrote %s: %d×%d cells after %d steps on %d ranks\n", out, size, size, steps, world.Size())
	return nil
}

const maxSize = 1 << 14

// simulate returns the plate's temperatures, row by row, on rank 0.
func simulate(ctx context.Context, world *client.Comm, size, steps int) ([]float64, error) {
	dims, err := client.DimsCreate(world.Size(), []int{0, 0})
	switch {
	case err != nil:
		return nil, err
	case size < dims[0] || size > maxSize:
		return nil, fmt.Errorf("-size is %d; on a grid of %v ranks use %d to %d", size, dims, dims[0], maxSize)
	case steps < 0:
		return nil, fmt.Errorf("-steps is %d; use 0 or more", steps)
	}
	grid, err := world.Cart(ctx, dims, nil)
	if err != nil {
		return nil, err
	}
	defer grid.Close()
	areas := make([]area, grid.Size())
	for rank := range areas {
		coords, err := grid.CartCoords(rank)
		if err != nil {
			return nil, err
		}
		areas[rank] = areaAt(coords, dims, size)
	}

	t := newTile(areas[grid.Rank()], size)
	// One block per neighbor, all as long as the longest edge of any tile.
	// Where the plate ends nothing arrives, so the rim stays at zero.
	longest := (size + dims[1] - 1) / dims[1]
	edges, halo := make([]float64, 4*longest), make([]float64, 4*longest)
	for range steps {
		t.copyEdges(edges)
		exchange := client.INeighborAlltoall(ctx, grid, edges, halo)
		t.updateInterior()
		if err := exchange.Wait(); err != nil {
			return nil, err
		}
		t.updateEdges(halo)
	}
	return collect(ctx, grid, t, areas, size)
}

// collect puts the tiles together on rank 0.
func collect(ctx context.Context, grid *client.Comm, t *tile, areas []area, size int) ([]float64, error) {
	if grid.Rank() != 0 {
		return nil, client.Gatherv(ctx, grid, t.cells(), nil, client.Layout{}, 0)
	}
	var layout client.Layout
	for _, a := range areas {
		layout.Counts = append(layout.Counts, a.rows*a.columns)
	}
	tiles, plate := make([]float64, size*size), make([]float64, size*size)
	if err := client.Gatherv(ctx, grid, t.cells(), tiles, layout, 0); err != nil {
		return nil, err
	}
	for _, a := range areas {
		for y := range a.rows {
			copy(plate[(a.top+y)*size+a.left:], tiles[:a.columns])
			tiles = tiles[a.columns:]
		}
	}
	return plate, nil
}
