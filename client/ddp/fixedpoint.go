package ddp

import (
	"errors"
	"fmt"
	"math"

	"github.com/rankmesh/rankmesh/client"
)

// ErrNotFinite means that a reproducible Reducer met a gradient that is NaN,
// infinite or beyond its limit, or that a round of [LocalSteps] ended with such
// weights. All ranks get it from the same call, and the communicator is still
// usable, so they can skip the step together.
var ErrNotFinite = errors.New("gradient is NaN or out of range")

// fixedPoint adds gradients as integers, which gives one sum in any order.
// Shares add up to 1, so terms within the limit cannot overflow.
type fixedPoint[T Float] struct {
	grads   []T
	tensors []span
	limit   float64
	scale   float64 // the power of two that takes limit to at most 2^62
	// sums has an entry per element, and then counts each tensor's bad elements.
	// The counts travel with the last bucket.
	sums []int64
}

func newFixedPoint[T Float](grads []T, tensors []span, limit float64) *fixedPoint[T] {
	_, exponent := math.Frexp(limit)
	return &fixedPoint[T]{
		grads: grads, tensors: tensors, limit: limit, scale: math.Ldexp(1, 62-exponent),
		sums: make([]int64, len(grads)+len(tensors)),
	}
}

func (f *fixedPoint[T]) begin(*client.Comm) { clear(f.sums) }

func (f *fixedPoint[T]) accumulate(share float64) { f.quantize(span{0, len(f.grads)}, share) }

func (f *fixedPoint[T]) quantize(part span, share float64) {
	sums, factor, limit := cut(f.sums, part), share*f.scale, f.limit
	for i, g := range cut(f.grads, part) {
		if x := float64(g); math.Abs(x) <= limit {
			sums[i] += int64(math.RoundToEven(x * factor))
		} else {
			f.sums[len(f.grads)+tensorAt(f.tensors, part.lo+i)]++
		}
	}
}

func (f *fixedPoint[T]) stages(x *call, share float64) []stage {
	return []stage{
		func(_ int, bucket span) *client.Request {
			f.quantize(bucket, share)
			if bucket.hi == len(f.grads) {
				bucket.hi = len(f.sums)
			}
			sums := cut(f.sums, bucket)
			return client.IAllreduce(x.ctx, x.comm, sums, sums, client.Sum, x.label)
		},
		func(_ int, bucket span) *client.Request {
			grads, unit := cut(f.grads, bucket), 1/f.scale
			for i, sum := range cut(f.sums, bucket) {
				grads[i] = T(float64(sum) * unit)
			}
			return nil
		},
	}
}

func (f *fixedPoint[T]) check() error {
	for tensor, bad := range f.sums[len(f.grads):] {
		if bad > 0 {
			return fmt.Errorf("ddp: %w: tensor %d has %d values that are NaN or beyond ±%g; "+
				"lower the learning rate, clip the gradients or raise WithGradientLimit", ErrNotFinite, tensor, bad, f.limit)
		}
	}
	return nil
}
