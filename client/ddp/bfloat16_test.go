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

var bfloat16 = []ddp.Option{ddp.WithBFloat16(true)}

// steady reduces a gradient that is the same at every step.
func steady(ctx context.Context, c *client.Comm, r *ddp.Reducer[float32]) error {
	return r.Reduce(ctx, c, 1, func(ready func(int)) error { fill(r, c.Rank(), ready); return nil })
}

// Without feedback, the error of the sum would grow by up to 2^-9 a step.
func TestRoundingErrorsDoNotBuildUp(t *testing.T) {
	const ranks, steps = 3, 100
	runReducers(t, ranks, bfloat16, func(ctx context.Context, c *client.Comm, r *ddp.Reducer[float32]) error {
		sums := make([]float64, sizes[2])
		for range steps {
			if err := steady(ctx, c, r); err != nil {
				return err
			}
			for i, g := range r.Grad(2) {
				sums[i] += float64(g)
			}
		}
		for i, got := range sums {
			if want := steps * (gradient(0, 2, i) + gradient(1, 2, i) + gradient(2, 2, i)) / ranks; !(math.Abs(got-want) <= 0x1p-7) {
				return fmt.Errorf("element %d adds up to %v, want %v", i, got, want)
			}
		}
		return nil
	})
}

func TestStepThatRerunsLeavesNoResidual(t *testing.T) {
	runReducers(t, 2, bfloat16, func(ctx context.Context, c *client.Comm, r *ddp.Reducer[float32]) error {
		if err := steady(ctx, c, r); err != nil {
			return err
		}
		first := flat(r)
		if err := steady(ctx, c, r); err != nil || slices.Equal(flat(r), first) {
			return errors.Join(err, errors.New("the residual had no effect within an epoch"))
		}
		next, err := c.Reform(ctx)
		if err != nil {
			return err
		}
		defer next.Close()
		if err := steady(ctx, next, r); err != nil || !slices.Equal(flat(r), first) {
			return errors.Join(err, errors.New("a residual outlived its epoch"))
		}
		return nil
	})
}

func TestInfinitySpoilsOnlyItsOwnStep(t *testing.T) {
	runReducers(t, 2, bfloat16, func(ctx context.Context, c *client.Comm, r *ddp.Reducer[float32]) error {
		for _, value := range []float32{float32(math.Inf(1)), 1} {
			err := r.Reduce(ctx, c, 1, func(func(int)) error { r.Grad(1)[0] = value; return nil })
			if got := r.Grad(1)[0]; err != nil || got != value {
				return errors.Join(err, fmt.Errorf("the mean of %v is %v", value, got))
			}
		}
		return nil
	})
}

func TestBFloat16SendsTwoBytesAnElement(t *testing.T) {
	hook := &traffic{}
	runReducers(t, 4, bfloat16, steady, hook.onRank0())
	// The weight, then every element to its owner, then the quarter that rank 0 owns.
	const elements = 5308
	if got, want := hook.bytes.Load(), int64(8+2*elements+2*elements/4); got != want {
		t.Errorf("rank 0 passed %d bytes to its collectives, want %d", got, want)
	}
}
