package ddp

import (
	"context"

	"github.com/rankmesh/rankmesh/client"
)

// Broadcast copies the root's tensors to all ranks, as a job does with its
// initial weights. Ranks that differ in the tensors' sizes get
// [client.ErrMismatch]. A job under package elastic does not need it: its ranks
// start from one state.
//
// It blocks until this rank's tensors are complete, and only reads the root's.
// Its other errors are those of [client.Bcast].
func Broadcast[T any](ctx context.Context, c *client.Comm, root int, tensors ...[]T) error {
	if len(tensors) == 0 {
		tensors = [][]T{nil} // a rank that has none must still meet those that have some
	}
	sizes := make([]int, len(tensors))
	for i, tensor := range tensors {
		sizes[i] = len(tensor)
	}
	label := labelFor("weights", sizes, "broadcast")
	requests := make([]*client.Request, len(tensors))
	for i, tensor := range tensors {
		requests[i] = client.IBcast(ctx, c, tensor, root, label)
	}
	return client.WaitAll(requests...)
}
