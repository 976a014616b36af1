package ddp

import (
	"sync"

	"github.com/rankmesh/rankmesh/internal/fault"
)

// readiness follows one backward pass.
type readiness struct {
	tensors []span

	mu      sync.Mutex
	changed sync.Cond
	ready   []bool
	pending int // the tensors from this one on are all ready
	ended   bool
	failed  bool
	err     error
}

func newReadiness(tensors []span) *readiness {
	r := &readiness{tensors: tensors, ready: make([]bool, len(tensors)), pending: len(tensors)}
	r.changed.L = &r.mu
	return r
}

// mark is the function that the backward pass knows as ready.
func (r *readiness) mark(i int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.err != nil:
	case i < 0 || i >= len(r.ready):
		r.err = fault.Invalid("ddp: ready(%d) names no tensor; they are numbered 0 to %d", i, len(r.ready)-1)
	case r.ready[i]:
		r.err = fault.Invalid("ddp: ready(%d) was called twice in one pass; call it after the last write to the tensor only", i)
	default:
		r.ready[i] = true
		for r.pending > 0 && r.ready[r.pending-1] {
			r.pending--
		}
		r.changed.Signal()
	}
}

// misuse returns the first mistake in a call of mark.
func (r *readiness) misuse() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.err
}

// end records that the pass has returned.
func (r *readiness) end(succeeded bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ended, r.failed = true, !succeeded
	r.changed.Signal()
}

// await blocks until the first n elements are ready, and reports false if the
// pass has failed. The very last element waits for the pass to return, so that
// no rank completes a mean to which a failed pass has contributed.
func (r *readiness) await(n int) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	for !r.ended && (n == r.tensors[0].hi || r.pending > 0 && r.tensors[r.pending-1].lo < n) {
		r.changed.Wait()
	}
	return !r.failed
}
