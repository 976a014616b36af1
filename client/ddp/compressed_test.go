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
	"github.com/rankmesh/rankmesh/client/meshtest"
)

var bfloat16 = []ddp.Option{ddp.WithBFloat16(true)}

func eachLossyMode(t *testing.T, f func(t *testing.T, mode []ddp.Option)) {
	t.Run("bfloat16", func(t *testing.T) { f(t, bfloat16) })
	t.Run("int8", func(t *testing.T) { f(t, []ddp.Option{ddp.WithInt8(true)}) })
}

// steady reduces a gradient that is the same at every step.
func steady(ctx context.Context, c *client.Comm, r *ddp.Reducer[float32]) error {
	return r.Reduce(ctx, c, 1, func(ready func(int)) error { fill(r, c.Rank(), ready); return nil })
}

// Without feedback, the error of the sum would grow by up to 2^-9 a step.
func TestRoundingErrorsDoNotBuildUp(t *testing.T) { eachLossyMode(t, checkSumOfSteps) }

func checkSumOfSteps(t *testing.T, mode []ddp.Option) {
	const ranks, steps = 3, 100
	runReducers(t, ranks, mode, func(ctx context.Context, c *client.Comm, r *ddp.Reducer[float32]) error {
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

func TestStepThatRerunsLeavesNoResidual(t *testing.T) { eachLossyMode(t, checkRerun) }

func checkRerun(t *testing.T, mode []ddp.Option) {
	runReducers(t, 2, mode, func(ctx context.Context, c *client.Comm, r *ddp.Reducer[float32]) error {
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

// uniform reduces a gradient whose elements are all alike, but for the first of tensor 1.
func uniform(ctx context.Context, c *client.Comm, r *ddp.Reducer[float32], value, odd float32) error {
	return r.Reduce(ctx, c, 1, func(func(int)) error {
		for tensor := range sizes {
			for i := range r.Grad(tensor) {
				r.Grad(tensor)[i] = value * (1 + float32(i%7)/64)
			}
		}
		r.Grad(1)[0] = odd
		return nil
	})
}

func TestStepThatIsSkippedLeavesNoTrace(t *testing.T) {
	inf, nan := float32(math.Inf(1)), float32(math.NaN())
	eachLossyMode(t, func(t *testing.T, mode []ddp.Option) {
		for _, skipped := range [][2]float32{{1e12, inf}, {1e12, nan}, {0.013, -inf}, {1.1e12, 1.1e12}} {
			runReducers(t, 3, mode, func(ctx context.Context, c *client.Comm, r *ddp.Reducer[float32]) error {
				odd := skipped[0]
				if c.Rank() == 1 {
					odd = skipped[1]
				}
				if err := uniform(ctx, c, r, skipped[0], odd); err != nil {
					return err
				}
				if got, next := r.Grad(1)[0], r.Grad(1)[1]; !near(got, skipped[1]) || !near(next, skipped[0]) {
					return fmt.Errorf("the means of %v are %v and %v", skipped, next, got)
				}
				fresh, err := ddp.New[float32](sizes, append([]ddp.Option{ddp.WithBucketSize(2500)}, mode...)...)
				if err = errors.Join(err, uniform(ctx, c, r, 0.01, 0.01), uniform(ctx, c, fresh, 0.01, 0.01)); err != nil {
					return err
				}
				if !slices.Equal(flat(r), flat(fresh)) || !near(r.Grad(2)[0], 0.01) {
					return fmt.Errorf("after a step of %v, the mean of 0.01 is %v, and not %v", skipped, r.Grad(2)[0], fresh.Grad(2)[0])
				}
				return nil
			})
		}
	})
}

func near(got, want float32) bool {
	x, y := float64(got), float64(want)
	return x == y || math.IsNaN(x) && math.IsNaN(y) || math.Abs(x/y-1) < 0.05
}

func TestNoWeightGivesZeroWhateverCameBefore(t *testing.T) {
	eachLossyMode(t, func(t *testing.T, mode []ddp.Option) {
		runReducers(t, 2, mode, func(ctx context.Context, c *client.Comm, r *ddp.Reducer[float32]) error {
			if err := errors.Join(steady(ctx, c, r), r.Reduce(ctx, c, 0, nil)); err != nil || slices.Max(flat(r)) != 0 {
				return errors.Join(err, errors.New("the mean is not zero"))
			}
			return nil
		})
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

func TestInt8SendsAByteAnElementAndAScaleABlock(t *testing.T) {
	hook := &traffic{}
	meshtest.Run(t, 4, func(ctx context.Context, c *client.Comm) error {
		r, err := ddp.New[float32]([]int{4096}, ddp.WithInt8(true))
		if err != nil {
			return err
		}
		return r.Reduce(ctx, c, 1, func(func(int)) error { return nil })
	}, hook.onRank0())
	const encoded = 4096 + 4*4096/256
	if got, want := hook.bytes.Load(), int64(8+encoded+encoded/4); got != want {
		t.Errorf("rank 0 passed %d bytes to its collectives, want %d", got, want)
	}
}

// A loss or a count often travels as a tensor beside gradients that are far smaller.
func TestInt8ScalesEachTensorByItself(t *testing.T) {
	runReducers(t, 3, []ddp.Option{ddp.WithInt8(true)}, func(ctx context.Context, c *client.Comm, r *ddp.Reducer[float32]) error {
		values := []float32{0, 1e-9, 1, 0, 1e9, 1e-3}
		err := r.Reduce(ctx, c, 1, func(func(int)) error {
			for tensor, value := range values {
				copy(r.Grad(tensor), slices.Repeat([]float32{value}, sizes[tensor]))
			}
			return nil
		})
		for tensor, value := range values {
			if slices.ContainsFunc(r.Grad(tensor), func(got float32) bool { return !near(got, value) }) {
				return fmt.Errorf("tensor %d is not all %v", tensor, value)
			}
		}
		return err
	})
}
