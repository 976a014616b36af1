package client_test

import (
	"context"
	"errors"
	"testing"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/meshtest"
)

// A rank that only sends closes each child while its data is still on the way.
func TestShortLivedCommunicatorsDeliverAllTheirData(t *testing.T) {
	const n = 4
	meshtest.Run(t, n, func(ctx context.Context, world *client.Comm) error {
		for round := range 150 {
			child, err := world.Dup(ctx)
			if err != nil {
				return err
			}
			root, x := round%n, []int{round * world.Rank()}
			err = same(client.Bcast(ctx, child, x, root), x, round*root)
			switch child.Rank() {
			case root:
				err = errors.Join(err, client.Send(ctx, child, x, (root+2)%n, round))
			case (root + 2) % n:
				err = errors.Join(err, receives(ctx, child, client.AnySource, client.AnyTag, root, round, round*root))
			}
			if err := errors.Join(err, child.Close()); err != nil {
				return about(err, "round %d", round)
			}
		}
		return nil
	})
}
