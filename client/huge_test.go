//go:build long

package client_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/meshtest"
)

// This needs 4 GiB of memory.
func TestBcastOfMoreBytesThanAnInt32Holds(t *testing.T) {
	pattern := func(i int) byte { return byte(i + i>>8 + i>>16 + i>>24 + 1) }
	meshtest.Run(t, 2, func(ctx context.Context, c *client.Comm) error {
		buf := make([]byte, 1<<31+1)
		if c.Rank() == 0 {
			for i := range buf {
				buf[i] = pattern(i)
			}
		}
		if err := client.Bcast(ctx, c, buf, 0); err != nil {
			return err
		}
		for i, b := range buf {
			if b != pattern(i) {
				return fmt.Errorf("byte %d is %d, want %d", i, b, pattern(i))
			}
		}
		return nil
	})
}
