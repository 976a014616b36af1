package dialtest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/rankmesh/rankmesh/client"
)

// checkGroup creates a group and checks its order of ranks.
func checkGroup(ctx context.Context, c *client.Comm, ranks ...int) (*client.Comm, error) {
	group, err := c.CreateGroup(ctx, ranks)
	if err != nil {
		return nil, err
	}
	got := make([]int, len(ranks))
	if err := client.Allgather(ctx, group, []int{c.Rank()}, got); err != nil || slices.Equal(got, ranks) {
		return group, err
	}
	return nil, fmt.Errorf("the group %v holds %v", ranks, got)
}

func TestOnlyItsMembersCreateAGroup(t *testing.T) {
	mixed(t, 4, func(ctx context.Context, c *client.Comm) error {
		// A list repeats both while its first group is open and after that has closed.
		for i, ranks := range [][]int{{2, 0}, {1}, {0, 1, 2}, {2, 0}, {0, 2}, {3, 1}, {3, 2, 1, 0}} {
			if !slices.Contains(ranks, c.Rank()) {
				continue
			}
			group, err := checkGroup(ctx, c, ranks...)
			if err == nil && len(ranks) > 2 && group.Rank() < 2 {
				_, err = checkGroup(ctx, group, 1, 0)
			}
			if err == nil && i > 0 {
				err = group.Close()
			}
			if err != nil {
				return err
			}
		}
		return count(ctx, c, 4)
	})
}

func TestBadListsOfAGroupBreakNothing(t *testing.T) {
	mixed(t, 3, func(ctx context.Context, c *client.Comm) error {
		me := c.Rank()
		for _, ranks := range [][]int{nil, {me, me}, {me, 3}, {me, -1}, {(me + 1) % 3}} {
			_, err := c.CreateGroup(ctx, ranks)
			if err := is(err, client.ErrInvalidArgument); err != nil {
				return err
			}
		}
		closed, err := checkGroup(ctx, c, 0, 1, 2)
		if err = errors.Join(err, closed.Close()); err != nil {
			return err
		}
		_, err = closed.CreateGroup(ctx, []int{me})
		return errors.Join(is(err, client.ErrClosed), count(ctx, c, 3))
	})
}

func TestTwoOrdersOfAGroupAreAMismatch(t *testing.T) {
	mixed(t, 2, func(ctx context.Context, c *client.Comm) error {
		_, err := c.CreateGroup(ctx, []int{c.Rank(), 1 - c.Rank()})
		return is(err, client.ErrMismatch)
	})
}

func TestGroupsCountTowardsTheLimitOfCommunicators(t *testing.T) {
	mixed(t, 2, func(ctx context.Context, c *client.Comm) error {
		for i := 0; c.Rank() == 0 && i < 1023; i++ {
			if _, err := c.CreateGroup(ctx, []int{0}); err != nil {
				return err
			}
		}
		_, err := c.CreateGroup(ctx, []int{0, 1})
		return errors.Join(is(err, client.ErrInvalidArgument), count(ctx, c, 2))
	})
}
