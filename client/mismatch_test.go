package client_test

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"testing"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/meshtest"
)

// quiet drops the warnings of failures that a test causes.
var quiet = meshtest.Configure(func(_ int, cfg *client.Config) { cfg.Logger = slog.New(slog.DiscardHandler) })

type rankFunc = func(context.Context, *client.Comm) error

func allreduceOf[T any](n int, op client.Op, opts ...client.Option) rankFunc {
	return func(ctx context.Context, c *client.Comm) error {
		return client.Allreduce(ctx, c, make([]T, n), make([]T, n), op, opts...)
	}
}

func bcastOf(n, root int) rankFunc {
	return func(ctx context.Context, c *client.Comm) error { return client.Bcast(ctx, c, make([]int, n), root) }
}

func barrier(ctx context.Context, c *client.Comm) error { return client.Barrier(ctx, c) }

func layoutOf(counts ...int) client.Layout { return client.Layout{Counts: counts} }

func TestRanksThatDisagreeAreToldHowAndCanReform(t *testing.T) {
	usual := allreduceOf[float32](100, client.Sum)
	reduceTo := func(root int) rankFunc {
		return func(ctx context.Context, c *client.Comm) error {
			return client.Reduce(ctx, c, []int{1}, []int{0}, client.Sum, root)
		}
	}
	alltoallv := func(fromFirst int) rankFunc {
		return func(ctx context.Context, c *client.Comm) error {
			return client.Alltoallv(ctx, c, make([]int, 21), layoutOf(7, 7, 7), make([]int, 30), layoutOf(fromFirst, 7, 7))
		}
	}
	allgatherv := func(first, second int) rankFunc {
		return func(ctx context.Context, c *client.Comm) error {
			l := layoutOf(first, second, 2)
			return client.Allgatherv(ctx, c, make([]int, l.Counts[c.Rank()]), make([]int, 6), l)
		}
	}
	gatherv := func(n int) rankFunc {
		return func(ctx context.Context, c *client.Comm) error {
			return client.Gatherv(ctx, c, make([]int, n), make([]int, 21), layoutOf(7, 7, 7), 0)
		}
	}
	reduceScatter := func(counts ...int) rankFunc {
		return func(ctx context.Context, c *client.Comm) error {
			return client.ReduceScatter(ctx, c, make([]int, 6), make([]int, counts[c.Rank()]), counts, client.Sum)
		}
	}
	cart := func(dims ...int) rankFunc {
		return func(ctx context.Context, c *client.Comm) error {
			_, err := c.Cart(ctx, dims, nil)
			return err
		}
	}
	for name, test := range map[string]struct {
		others, last rankFunc
		words        []string
	}{
		"collective":         {usual, barrier, []string{"allreduce", "barrier"}},
		"count":              {usual, allreduceOf[float32](200, client.Sum), []string{"count", "100", "200"}},
		"none against one":   {allreduceOf[int](0, client.Sum), allreduceOf[int](1, client.Sum), []string{"count"}},
		"across a threshold": {usual, allreduceOf[float32](1<<21, client.Sum), []string{"count", "100", "2097152"}},
		"type":               {usual, allreduceOf[int32](100, client.Sum), []string{"type", "float32", "int32"}},
		"kind of half":       {allreduceOf[client.Float16](1, client.Sum), allreduceOf[client.BFloat16](1, client.Sum), []string{"type", "bfloat16"}},
		"operator":           {usual, allreduceOf[float32](100, client.Max), []string{"operator", "sum", "max"}},
		"label":              {usual, allreduceOf[float32](100, client.Sum, client.WithLabel("loss")), []string{"label", "loss"}},
		"algorithm": {
			allreduceOf[int](9, client.Sum, client.WithAlgorithm("ring")), allreduceOf[int](9, client.Sum, client.WithAlgorithm("rab2")),
			[]string{"algorithm", "ring", "rab2"},
		},
		"two roots":             {bcastOf(1, 0), bcastOf(1, 2), []string{"root"}},
		"no root":               {bcastOf(1, 2), bcastOf(1, 0), []string{"root"}},
		"root of a reduction":   {reduceTo(0), reduceTo(2), []string{"root"}},
		"alltoallv too long":    {alltoallv(7), alltoallv(5), []string{"count 7", "count 5"}},
		"alltoallv too short":   {alltoallv(7), alltoallv(9), []string{"count 7", "count 9"}},
		"alltoallv unexpected":  {alltoallv(7), alltoallv(0), []string{"count 7", "count 0"}},
		"gatherv empty":         {gatherv(7), gatherv(0), []string{"count 7", "count 0"}},
		"allgatherv counts":     {allgatherv(1, 3), allgatherv(3, 1), []string{"count"}},
		"reduce_scatter counts": {reduceScatter(1, 3, 2), reduceScatter(3, 1, 2), []string{"count"}},
		"grid":                  {cart(3, 1), cart(1, 3), []string{"[3 1]", "[1 3]"}},
	} {
		t.Run(name, func(t *testing.T) {
			meshtest.Run(t, 3, func(ctx context.Context, c *client.Comm) error {
				call := test.others
				if c.Rank() == 2 {
					call = test.last
				}
				// A rank that only sends learns of it in the next call.
				err := cmp.Or(call(ctx, c), barrier(ctx, c))
				if err := failsWith(err, client.ErrMismatch, append([]string{"rank-2"}, test.words...)...); err != nil {
					return err
				}
				if c, err = c.Reform(ctx); err != nil {
					return err
				}
				x := []int{1}
				return same(client.Allreduce(ctx, c, x, x, client.Sum), x, 3)
			}, quiet)
		})
	}
}

func TestASenderLearnsOfAMismatchWhenItCloses(t *testing.T) {
	for name, other := range map[string]rankFunc{"from a receiver": bcastOf(2, 0), "from another sender": bcastOf(1, 1)} {
		t.Run(name, func(t *testing.T) {
			cluster := meshtest.New(t, 2, quiet)
			outcomes := make(chan error, 2)
			cluster.Go(func(ctx context.Context, c *client.Comm) error {
				call := other
				if c.Rank() == 0 {
					call = bcastOf(1, 0)
				}
				outcomes <- errors.Join(call(ctx, c), c.Close())
				return nil
			})
			for range 2 {
				if err := failsWith(<-outcomes, client.ErrMismatch, "rank-0", "rank-1"); err != nil {
					t.Error(err)
				}
			}
		})
	}
}

func TestAnEdgeListedAtOneEndIsAMismatch(t *testing.T) {
	meshtest.Run(t, 3, func(ctx context.Context, c *client.Comm) error {
		var destinations []int
		if c.Rank() == 0 {
			destinations = []int{2}
		}
		_, err := c.Graph(ctx, nil, destinations)
		return failsWith(err, client.ErrMismatch, "rank-0", "rank-2")
	}, quiet)
}
