package ddp

import (
	"math"
	"slices"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/internal/colls"
)

// bfloat16s sends float32 gradients as bfloat16. Each rank owns one segment of a
// bucket: it receives the others' terms, adds them to its own in float32, and
// sends the rounded sum to all. An Allreduce of bfloat16 would move the same
// bytes but hide the second rounding. Here every rounding happens on a rank that
// keeps the error, so what has been delivered, plus all ranks' residuals, is
// always the sum of the true means.
type bfloat16s struct {
	floats[float32]
	residual []float32
	epoch    int64 // in which the residual arose
	// There is one slot for each bucket that can be between its stages.
	slots [3]struct{ segments, terms []colls.BFloat16 }
	tile  [2048]float32 // keeps the passes over an element within the cache
}

func newBFloat16s(grads []float32) *bfloat16s {
	return &bfloat16s{floats: floats[float32]{grads: grads}, residual: make([]float32, len(grads))}
}

func (h *bfloat16s) begin(c *client.Comm) {
	h.floats.begin(c)
	if c.Epoch() != h.epoch {
		h.epoch = c.Epoch()
		clear(h.residual)
	}
}

func (h *bfloat16s) stages(x *call, share float64) []stage {
	rank, size := x.comm.Rank(), x.comm.Size()
	// Segments are equally long on the wire, so the last ones may hold padding.
	layout := func(bucket span) (each int, own span) {
		each = (bucket.len() + size - 1) / size
		return each, span{min(bucket.lo+rank*each, bucket.hi), min(bucket.lo+(rank+1)*each, bucket.hi)}
	}
	scatter := func(number int, bucket span) *client.Request {
		slot := &h.slots[number%len(h.slots)]
		each, own := layout(bucket)
		slot.segments = slices.Grow(slot.segments[:0], each*size)[:each*size]
		slot.terms = slices.Grow(slot.terms[:0], each*size)[:each*size]
		for _, others := range []span{{bucket.lo, own.lo}, {own.hi, bucket.hi}} {
			for part := range others.split(len(h.tile)) {
				h.weigh(part, share)
				h.round(slot.segments[part.lo-bucket.lo:], part)
			}
		}
		return client.IAlltoall(x.ctx, x.comm, slot.segments, slot.terms, x.label)
	}
	gather := func(number int, bucket span) *client.Request {
		slot := &h.slots[number%len(h.slots)]
		each, own := layout(bucket)
		sum := slot.segments[rank*each:][:each]
		for part := range own.split(len(h.tile)) {
			h.weigh(part, share)
			for peer := range size {
				if peer != rank {
					term := h.tile[:part.len()]
					colls.FromHalves(term, slot.terms[peer*each+part.lo-own.lo:])
					add(cut(h.grads, part), term)
				}
			}
			h.round(sum[part.lo-own.lo:], part)
		}
		return client.IAllgather(x.ctx, x.comm, sum, slot.segments, x.label)
	}
	widen := func(number int, bucket span) *client.Request {
		colls.FromHalves(cut(h.grads, bucket), h.slots[number%len(h.slots)].segments)
		return nil
	}
	return []stage{scatter, gather, widen}
}

// round writes a tile of the gradients plus its residual to dst, and keeps what
// was lost as the new residual.
func (h *bfloat16s) round(dst []colls.BFloat16, part span) {
	residual, rounded := cut(h.residual, part), h.tile[:part.len()]
	add(residual, cut(h.grads, part))
	colls.ToHalves(dst, residual)
	colls.FromHalves(rounded, dst)
	for i, sent := range rounded {
		lost := residual[i] - sent
		if math.Float32bits(lost)<<1 >= 0xff<<24 {
			lost = 0 // an infinity or NaN must spoil only its own step
		}
		residual[i] = lost
	}
}

func add(sum, term []float32) {
	for i, x := range term[:len(sum)] {
		sum[i] += x
	}
}
