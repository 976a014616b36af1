package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/ddp"
)

// The elements in a block: none, under a frame, under a chunk, and several chunks.
var counts = []int{0, 3, 5_001, 150_001}

// input returns floats whose sum depends on the order of its terms.
func input(seed, n int) []float32 {
	values := make([]float32, n)
	for i := range values {
		values[i] = float32(uint32(i+1)*uint32(2*seed+1)*2654435761>>8) / 3e6
	}
	return values
}

func digest(values []float32) uint32 {
	data := make([]byte, 0, 4*len(values))
	for _, v := range values {
		data = binary.LittleEndian.AppendUint32(data, math.Float32bits(v))
	}
	return crc32.ChecksumIEEE(data)
}

// A call leaves its result in recv. Both buffers have room for a block of n for every rank.
type call func(send, recv []float32, n int, o client.Option) error

// collectives returns the calls on a ring, by their names in a rules file.
func collectives(ctx context.Context, c *client.Comm) map[string]call {
	size, root := c.Size(), c.Size()-1
	blocks := func(count, n int) client.Layout { return client.Layout{Counts: slices.Repeat([]int{n}, count)} }
	return map[string]call{
		"barrier": func(_, _ []float32, _ int, o client.Option) error { return client.Barrier(ctx, c, o) },
		"allreduce": func(s, r []float32, _ int, o client.Option) error {
			return client.Allreduce(ctx, c, s, r, client.Sum, o)
		},
		"scan":   func(s, r []float32, _ int, o client.Option) error { return client.Scan(ctx, c, s, r, client.Sum, o) },
		"exscan": func(s, r []float32, _ int, o client.Option) error { return client.Exscan(ctx, c, s, r, client.Max, o) },
		"reduce": func(s, r []float32, _ int, o client.Option) error {
			return client.Reduce(ctx, c, s, r, client.Avg, root, o)
		},
		"gather":    func(s, r []float32, n int, o client.Option) error { return client.Gather(ctx, c, s[:n], r, root, o) },
		"scatter":   func(s, r []float32, n int, o client.Option) error { return client.Scatter(ctx, c, s, r[:n], root, o) },
		"allgather": func(s, r []float32, n int, o client.Option) error { return client.Allgather(ctx, c, s[:n], r, o) },
		"alltoall":  func(s, r []float32, _ int, o client.Option) error { return client.Alltoall(ctx, c, s, r, o) },
		"bcast": func(s, r []float32, _ int, o client.Option) error {
			copy(r, s)
			return client.Bcast(ctx, c, r, root, o)
		},
		"reduce_scatter": func(s, r []float32, n int, o client.Option) error {
			return client.ReduceScatter(ctx, c, s, r[:n], blocks(size, n).Counts, client.Sum, o)
		},
		"gatherv": func(s, r []float32, n int, o client.Option) error {
			return client.Gatherv(ctx, c, s[:n], r, blocks(size, n), root, o)
		},
		"scatterv": func(s, r []float32, n int, o client.Option) error {
			return client.Scatterv(ctx, c, s, blocks(size, n), r[:n], root, o)
		},
		"allgatherv": func(s, r []float32, n int, o client.Option) error {
			return client.Allgatherv(ctx, c, s[:n], r, blocks(size, n), o)
		},
		"alltoallv": func(s, r []float32, n int, o client.Option) error {
			return client.Alltoallv(ctx, c, s, blocks(size, n), r, blocks(size, n), o)
		},
		"neighbor_allgather": func(s, r []float32, n int, o client.Option) error {
			return client.NeighborAllgather(ctx, c, s[:n], r[:2*n], o)
		},
		"neighbor_alltoall": func(s, r []float32, n int, o client.Option) error {
			return client.NeighborAlltoall(ctx, c, s[:2*n], r[:2*n], o)
		},
		"neighbor_alltoallv": func(s, r []float32, n int, o client.Option) error {
			return client.NeighborAlltoallv(ctx, c, s[:2*n], blocks(2, n), r[:2*n], blocks(2, n), o)
		},
	}
}

// messages returns calls that exchange tagged messages with both neighbors.
func messages(ctx context.Context, c *client.Comm) map[string]call {
	left, right := (c.Rank()+c.Size()-1)%c.Size(), (c.Rank()+1)%c.Size()
	return map[string]call{
		"sendrecv": func(s, r []float32, n int, _ client.Option) error {
			_, err := client.Sendrecv(ctx, c, s[:n], right, 7, r, left, 7)
			return err
		},
		"out of order": func(s, r []float32, n int, _ client.Option) error {
			first, second := client.ISend(ctx, c, s[:n], left, 1), client.ISend(ctx, c, s[n:2*n], left, 2)
			if _, err := client.Recv(ctx, c, r[:n], client.AnySource, 2); err != nil {
				return err
			}
			return client.WaitAll(first, second, client.IRecv(ctx, c, r[n:], right, client.AnyTag))
		},
	}
}

// reductions returns calls that average gradients in each mode, twice so that residuals count.
func reductions(ctx context.Context, c *client.Comm) map[string]call {
	with := func(option ddp.Option) call {
		return func(s, r []float32, n int, _ client.Option) error {
			reducer, err := ddp.New[float32]([]int{1, n + 1}, option)
			for step := 0; step < 2 && err == nil; step++ {
				err = reducer.Reduce(ctx, c, float64(1+c.Rank()), func(func(int)) error {
					copy(reducer.Grad(1), s)
					return nil
				})
				copy(r[step*n:], reducer.Grad(1))
			}
			return err
		}
	}
	return map[string]call{
		"gradients":              with(ddp.WithBucketSize(40_000)),
		"bfloat16 gradients":     with(ddp.WithBFloat16(true)),
		"reproducible gradients": with(ddp.WithReproducible(true)),
	}
}

// calls needs at least two ranks.
func calls(ctx context.Context, world *client.Comm, forced []string) error {
	reversed, err := world.Split(ctx, 0, -world.Rank())
	if err != nil {
		return err
	}
	ring, err := reversed.Cart(ctx, []int{world.Size()}, []bool{true})
	if err != nil {
		return err
	}
	all := collectives(ctx, ring)
	maps.Copy(all, messages(ctx, world))
	maps.Copy(all, reductions(ctx, world))
	try := func(name string, n int) error {
		kind, algorithm, _ := strings.Cut(name, "=")
		recv := make([]float32, n*world.Size())
		if err := all[kind](input(world.Rank(), len(recv)), recv, n, client.WithAlgorithm(algorithm)); err != nil {
			return fmt.Errorf("%s of %d: %w", name, n, err)
		}
		fmt.Printf("result: %s of %d is %08x\n", name, n, digest(recv))
		return nil
	}
	for _, name := range slices.Sorted(maps.Keys(all)) {
		for _, n := range counts {
			if err := try(name, n); err != nil {
				return err
			}
		}
	}
	for _, name := range forced {
		if err := try(name, 70_001); err != nil {
			return err
		}
	}
	return nil
}
