package ddp

import (
	"fmt"
	"math"

	"github.com/rankmesh/rankmesh/internal/fault"
)

// An Option configures a [Reducer] or [LocalSteps]. The zero Option changes nothing.
type Option struct{ apply func(*settings) }

type settings struct {
	bucket       int
	bucketGiven  bool
	bfloat16     bool
	int8         bool
	reproducible bool
	limit        float64

	outerRate, outerMomentum float64
}

// WithBucketSize sets how many elements are reduced in one call. The default is
// 1<<18, or 1<<16 for bfloat16 and int8, which are meant for slow links. Smaller
// buckets start sooner and queue less, but pay the network's latency more often.
func WithBucketSize(elements int) Option {
	return Option{func(s *settings) { s.bucket, s.bucketGiven = elements, true }}
}

// WithBFloat16 sends float32 gradients as bfloat16 if on is set, which halves the
// traffic. They are added in float32, and all ranks still get the same bits.
//
// Each rank remembers what it rounded away and adds it to its next gradient, so
// rounding errors do not build up. That memory is as large as the gradients. It
// is dropped after a step that failed or whose mean is not finite, and wherever
// it outweighs the next gradient, so a step that is skipped spoils no other. It
// is dropped when the epoch changes too, and so is no part of the state that a
// newcomer copies.
func WithBFloat16(on bool) Option { return Option{func(s *settings) { s.bfloat16 = on }} }

// WithInt8 sends float32 gradients as 8-bit integers if on is set, which is just
// over a quarter of the traffic. Each block of up to 256 elements of a tensor has
// a scale of its own. Infinities and NaN arrive as they are. Sums, bits and
// rounding errors are treated as under [WithBFloat16].
func WithInt8(on bool) Option { return Option{func(s *settings) { s.int8 = on }} }

// WithOuterOptimizer sets the learning rate and the Nesterov momentum of
// [LocalSteps], which are 0.7 and 0.9 by default. With 1 and 0 a round ends at
// the mean of the ranks' weights. A [Reducer] ignores it.
func WithOuterOptimizer(rate, momentum float64) Option {
	return Option{func(s *settings) { s.outerRate, s.outerMomentum = rate, momentum }}
}

// WithReproducible makes the mean depend only on the micro-batches, if on is
// set: not on which rank computed which, on the number of ranks, or
// on the algorithm. Use it with a [Sampler] that has a fixed number of shards.
//
// Each micro-batch's gradient is rounded to int64 at one scale, and integers are
// added. That puts 8 bytes per element on the wire and as many in memory.
// Weights must be whole numbers. A gradient that is NaN or beyond the limit of
// [WithGradientLimit] gives [ErrNotFinite].
func WithReproducible(on bool) Option { return Option{func(s *settings) { s.reproducible = on }} }

// WithGradientLimit sets the largest magnitude that a reproducible Reducer
// takes. Its resolution is at most limit/2^61. The default is 65536.
func WithGradientLimit(limit float64) Option { return Option{func(s *settings) { s.limit = limit }} }

func resolve(opts []Option) (settings, error) {
	s := settings{bucket: 1 << 18, limit: 1 << 16, outerRate: 0.7, outerMomentum: 0.9}
	for _, o := range opts {
		if o.apply != nil {
			o.apply(&s)
		}
	}
	if (s.bfloat16 || s.int8) && !s.bucketGiven {
		s.bucket = 1 << 16
	}
	switch {
	case s.bucket < 1:
		return s, fault.Invalid("ddp: the bucket size is %d; it must be at least 1 element", s.bucket)
	case math.IsNaN(s.limit) || s.limit < 1e-30 || s.limit > 1e30:
		return s, fault.Invalid("ddp: the gradient limit is %v; it must be from 1e-30 to 1e30", s.limit)
	case s.bfloat16 && s.int8:
		return s, fault.Invalid("ddp: both WithBFloat16 and WithInt8 are on; choose one of the two")
	case (s.bfloat16 || s.int8) && s.reproducible:
		return s, fault.Invalid("ddp: bfloat16 and int8 are not reproducible, since each rank rounds its own sum; choose one of the two options")
	case !(s.outerRate > 0 && s.outerRate <= math.MaxFloat32 && s.outerMomentum >= 0 && s.outerMomentum < 1):
		return s, fault.Invalid("ddp: the outer rate is %v and the momentum %v; the rate must be above 0, and the momentum from 0 to below 1", s.outerRate, s.outerMomentum)
	}
	return s, nil
}

func (s settings) String() string {
	mode := "plain"
	switch {
	case s.bfloat16:
		mode = "bfloat16"
	case s.int8:
		mode = "int8"
	case s.reproducible:
		mode = fmt.Sprint("reproducible up to ", s.limit)
	}
	return fmt.Sprintf("buckets of %d, %s", s.bucket, mode)
}
