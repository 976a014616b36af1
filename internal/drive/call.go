package drive

import (
	"math"
	"sync"

	"github.com/rankmesh/rankmesh/colls"
	"github.com/rankmesh/rankmesh/internal/plan"
)

// A Checker refuses the calls that a rank would, without making them.
type Checker struct{ planner *colls.Planner }

// NewChecker returns the checker for a place.
func NewChecker(p colls.Place) Checker { return Checker{colls.NewPlanner(p, nil, PieceBytes)} }

var tasks = sync.Pool{New: func() any { return new(plan.Task) }}

// Check returns the error that the rank would find in a call's arguments.
func (c Checker) Check(call *colls.Call) error {
	t := tasks.Get().(*plan.Task)
	defer tasks.Put(t)
	defer t.Release()
	return c.planner.Prepare(call, t)
}

// Uses reports whether a rank has data to send in a collective, and whether it
// receives any. MPI ignores its other buffers.
func Uses(kind colls.Kind, rank, root int) (sends, receives bool) {
	switch kind {
	case colls.Barrier:
		return false, false
	case colls.Bcast:
		return rank == root, rank != root
	case colls.Reduce, colls.Gather, colls.Gatherv:
		return true, rank == root
	case colls.Scatter, colls.Scatterv:
		return rank == root, true
	case colls.Exscan:
		return true, rank != 0
	default:
		return true, true
	}
}

// Layouts reports which of a collective's buffers are cut up by a layout.
func Layouts(kind colls.Kind) (send, recv bool) {
	both := kind == colls.Alltoallv || kind == colls.NeighborAlltoallv
	return both || kind == colls.Scatterv, both || kind == colls.Gatherv || kind == colls.Allgatherv
}

// Neighborly reports whether a collective follows the topology.
func Neighborly(kind colls.Kind) bool {
	return kind == colls.NeighborAllgather || kind == colls.NeighborAlltoall || kind == colls.NeighborAlltoallv
}

// Int narrows a number from the wire. One that does not fit stays out of range.
func Int(n int64) int { return int(min(max(n, math.MinInt), math.MaxInt)) }

// Ints converts a list to or from the wire's integers.
func Ints[To, From int | int32 | int64](from []From) []To {
	if len(from) == 0 {
		return nil
	}
	to := make([]To, len(from))
	for i, n := range from {
		to[i] = To(Int(int64(n)))
	}
	return to
}
