package ddp

import "github.com/rankmesh/rankmesh/client"

// floats adds gradients in their own type, in place.
type floats[T Float] struct {
	grads []T
	aside []T // empty unless this call has had an earlier micro-batch
}

func (f *floats[T]) begin(*client.Comm) { f.aside = f.aside[:0] }

func (f *floats[T]) accumulate(share float64) {
	f.weigh(span{0, len(f.grads)}, share)
	f.aside = append(f.aside[:0], f.grads...)
}

// weigh turns part of the gradients into this rank's term of the mean.
func (f *floats[T]) weigh(part span, share float64) {
	grads, by := cut(f.grads, part), T(share)
	if len(f.aside) > 0 {
		for i, earlier := range cut(f.aside, part) {
			grads[i] = grads[i]*by + earlier
		}
	} else if by != 1 {
		for i := range grads {
			grads[i] *= by
		}
	}
}

func (f *floats[T]) stages(x *call, share float64) []stage {
	return []stage{
		func(_ int, bucket span) *client.Request {
			f.weigh(bucket, share)
			grads := cut(f.grads, bucket)
			return client.IAllreduce(x.ctx, x.comm, grads, grads, client.Sum, x.label)
		},
		func(int, span) *client.Request { return nil },
	}
}

func (*floats[T]) check() error { return nil }
