package exec

import (
	"github.com/rankmesh/rankmesh/internal/plan"
	"github.com/rankmesh/rankmesh/internal/unsafeslice"
)

const (
	// minUncached is the least result that would not stay in the cache anyway.
	minUncached = 8 << 20
	// maxStint bounds a call into assembly, which the scheduler cannot interrupt.
	maxStint = 256 << 10
)

// worthBypassingCache reports whether a task writes a long result that it never
// reads again. Ordinary stores would first fetch each line that they overwrite.
func worthBypassingCache(t *plan.Task) bool {
	if t.Kernels.Combine != nil || len(t.Plan.Rounds) != 1 {
		return false
	}
	total := 0
	for _, b := range t.Out {
		total += len(b)
	}
	return total >= minUncached
}

// copy is the built-in copy, for slices that are apart or begin at one address.
func (e *Executor) copy(dst, src []byte) int {
	n := min(len(dst), len(src))
	switch {
	case n == 0 || &dst[0] == &src[0]:
	case e.uncached:
		copyUncached(dst[:n], src[:n])
	default:
		copy(dst, src)
	}
	return n
}

func copyUncached(dst, src []byte) {
	n := copy(dst, src[:min(len(src), int(-unsafeslice.Addr(dst)%cacheLine))])
	for len(dst)-n >= cacheLine {
		end := n + min(len(dst)-n, maxStint)&^(cacheLine-1)
		storeLines(dst[n:end], src[n:end])
		n = end
	}
	copy(dst[n:], src[n:])
}
