//go:build !race

package client_test

import (
	"context"
	"errors"
	"testing"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/meshtest"
)

// A world of one has no links, so any allocation is the call's own. The race
// detector makes pools drop what they are given.
func TestBlockingCollectivesDoNotAllocate(t *testing.T) {
	meshtest.Run(t, 1, func(ctx context.Context, c *client.Comm) (err error) {
		send, recv := make([]float32, 64), make([]float32, 64)
		calls := func() {
			layout := client.Layout{Counts: []int{60}, Displs: []int{4}}
			err = errors.Join(err,
				client.Allreduce(ctx, c, send, recv, client.Sum, client.WithLabel("grads"), client.WithAlgorithm("ring")),
				client.Alltoallv(ctx, c, send, layout, recv, layout),
				client.ReduceScatter(ctx, c, send, recv, []int{64}, client.Max),
				client.Bcast(ctx, c, send, 0),
				client.Barrier(ctx, c))
		}
		for range 1000 { // until the record of recent calls is full
			calls()
		}
		allocations := testing.AllocsPerRun(200, calls)
		return same(err, []float64{allocations}, 0)
	})
}
