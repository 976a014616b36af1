//go:build system

// Package python tests the example of a driver against served ranks.
package python

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/internal/testing/servicetest"
)

func TestMain(m *testing.M) {
	if out, err := exec.Command("./generate").CombinedOutput(); err != nil {
		fmt.Printf("generating the stubs: %v\n%s", err, out)
		os.Exit(1)
	}
	m.Run()
}

func TestTypes(t *testing.T) {
	if out, err := exec.Command("mypy", "--cache-dir", t.TempDir()).CombinedOutput(); err != nil {
		t.Errorf("mypy: %v\n%s", err, out)
	}
}

func TestSumBesideAGoDriver(t *testing.T) {
	j := servicetest.Start(t, 2, 2)
	j.Each(2, func(ctx context.Context, i int) error {
		if i == 1 {
			out, err := exec.CommandContext(ctx, "/usr/bin/python3", "-B", "drive.py", j.Addr(i), "1", "2.5").CombinedOutput()
			if want := "rank 1 of 2: 11.0 22.5\n"; string(out) != want {
				return errors.Join(fmt.Errorf("got %q, want %q", out, want), err)
			}
			return err
		}
		world, err := client.Dial(ctx, j.Addr(i))
		if err != nil {
			return err
		}
		x := []float64{10, 20}
		return errors.Join(client.Allreduce(ctx, world, x, x, client.Sum), world.Close())
	})
}
