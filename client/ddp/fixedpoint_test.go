package ddp_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/ddp"
)

// shardedMean reduces 7 uneven shards on the given number of ranks.
func shardedMean(t *testing.T, ranks int, opts ...ddp.Option) (mean []float32) {
	runReducers(t, ranks, opts, func(ctx context.Context, c *client.Comm, r *ddp.Reducer[float32]) error {
		sampler, err := ddp.NewSampler(ddp.SamplerConfig{Samples: 100, Batch: 31, Shards: 7})
		if err != nil {
			return err
		}
		shards := sampler.Deal(c)
		err = r.Accumulate(ctx, c, ddp.Weights(shards), func(i int, ready func(int)) error {
			fill(r, shards[i].Samples[0]+shards[i].Rand.IntN(1000), ready)
			return nil
		})
		if c.Rank() == 0 {
			mean = flat(r)
		}
		return err
	})
	return mean
}

func TestReproducibleMeanIgnoresTheRanks(t *testing.T) {
	if slices.Equal(shardedMean(t, 1), shardedMean(t, 3)) {
		t.Fatal("these gradients have one float sum in any order, so they test nothing")
	}
	want := shardedMean(t, 1, ddp.WithReproducible(true))
	for _, ranks := range []int{2, 3, 4, 8} {
		if !slices.Equal(shardedMean(t, ranks, ddp.WithReproducible(true), ddp.WithBucketSize(500*ranks)), want) {
			t.Errorf("%d ranks give another mean than one", ranks)
		}
	}
}

func TestBadGradientIsAnErrorOnAllRanks(t *testing.T) {
	const limit = 1023.9375 // just below a power of two, where the sum comes closest to overflow
	opts := []ddp.Option{ddp.WithReproducible(true), ddp.WithGradientLimit(limit)}
	runReducers(t, 3, opts, func(ctx context.Context, c *client.Comm, r *ddp.Reducer[float64]) error {
		for tensor, bad := range map[int]float64{1: math.NaN(), 2: math.Inf(-1), 4: 1024, 5: -1024} {
			// Ranks go through the map in different orders, and rank 1's counts.
			chosen := []int{tensor}
			if err := client.Bcast(ctx, c, chosen, 1); err != nil {
				return err
			}
			err := r.Accumulate(ctx, c, []float64{1, 1}, func(micro int, _ func(int)) error {
				if c.Rank() == 1 && micro == tensor%2 {
					r.Grad(tensor)[0] = bad
				}
				return nil
			})
			if err := expectError(err, ddp.ErrNotFinite, fmt.Sprintf("tensor %d has 1 ", chosen[0])); err != nil {
				return err
			}
		}
		err := r.Reduce(ctx, c, 1, func(func(int)) error { r.Grad(4)[0] = limit; return nil })
		if got := r.Grad(4)[0]; err != nil || !(math.Abs(got-limit) < 1e-12) {
			return errors.Join(err, fmt.Errorf("the mean of the limit is %v", got))
		}
		return nil
	})
}
