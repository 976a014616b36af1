//go:build system

// Package python tests the Python client against served ranks.
package python

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/internal/etcdembed"
	"github.com/rankmesh/rankmesh/internal/sidecar/service"
	"github.com/rankmesh/rankmesh/internal/testing/servicetest"
	"github.com/rankmesh/rankmesh/server"
)

func TestMain(m *testing.M) {
	if out, err := exec.Command("./generate").CombinedOutput(); err != nil {
		fmt.Printf("generating the stubs: %v\n%s", err, out)
		os.Exit(1)
	}
	m.Run()
}

func python(ctx context.Context, target string, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, "/usr/bin/python3", append([]string{"-B"}, args...)...)
	cmd.Env = append(os.Environ(), "PYTHONPATH=.", "RANKMESH_TARGET="+target)
	out, err := cmd.CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%w\n%s", err, out)
	}
	return string(out), err
}

func TestTypes(t *testing.T) {
	if out, err := exec.Command("mypy", "--cache-dir", t.TempDir()).CombinedOutput(); err != nil {
		t.Errorf("mypy: %v\n%s", err, out)
	}
}

func TestFit(t *testing.T) {
	j := servicetest.Start(t, 2, 2)
	j.Each(2, func(ctx context.Context, i int) error {
		out, err := python(ctx, "", "fit.py", j.Addr(i))
		if want := fmt.Sprintf("rank %d of 2: y = 3.00 x + 0.50\n", i); err == nil && out != want {
			return fmt.Errorf("got %q, want %q", out, want)
		}
		return err
	})
}

func TestAnExceptionReachesTheOthersAsADeath(t *testing.T) {
	j := servicetest.Start(t, 2, 1)
	j.Each(2, func(ctx context.Context, i int) error {
		if i == 1 {
			if out, _ := python(ctx, j.Addr(i), "-c", "import comm\nwith comm.dial() as w: w.barrier(); w.recv(comm.np.zeros(1)); 1/0"); !strings.Contains(out, "ZeroDivisionError") {
				return errors.New(out)
			}
			return nil
		}
		world, err := client.Dial(ctx, j.Addr(i))
		if err != nil {
			return err
		}
		defer world.Close()
		err = errors.Join(client.Barrier(ctx, world), client.Send(ctx, world, []float64{0}, 1, 0), client.Barrier(ctx, world))
		if e, ok := errors.AsType[*client.Error](err); !ok || !errors.Is(e, client.ErrPeerLost) || e.Name != "rank-1" {
			return errors.Join(errors.New("want the loss of rank-1"), err)
		}
		return nil
	})
}

func TestOneJobWithGoRanks(t *testing.T) {
	j := servicetest.New(t, service.Config{})
	etcd, err := etcdembed.Start(j.Ctx, etcdembed.Options{})
	if err != nil {
		t.Fatal(err)
	}
	defer etcd.Close()
	endpoints := []string{etcd.Endpoint()}
	served, err := service.Start(j.Ctx, service.Config{Rank: server.Config{Job: "mixed", Etcd: endpoints, Size: 3, MinSize: 2, Name: "rank-1"}})
	if err != nil {
		t.Fatal(err)
	}
	defer served.Close()

	j.Each(3, func(ctx context.Context, i int) error {
		if i == 1 {
			_, err := python(ctx, served.Addr().String(), "testdata/beside_go.py")
			return err
		}
		world, err := client.Join(ctx, client.Config{Job: "mixed", Etcd: endpoints, Size: 3, MinSize: 2, Name: fmt.Sprint("rank-", i)})
		if err != nil {
			return err
		}
		defer world.Close()
		if err := collectives(ctx, world); err != nil || i == 2 {
			return err
		}
		if err := client.Barrier(ctx, world); !errors.Is(err, client.ErrPeerLost) {
			return errors.Join(errors.New("want the loss of rank-2"), err)
		}
		if world, err = world.Reform(ctx); err != nil {
			return err
		}
		n := []int32{1}
		return errors.Join(client.Allreduce(ctx, world, n, n, client.Sum), same(n, 2), world.Close())
	})
}

func same[T comparable](got []T, want ...T) error {
	if !slices.Equal(got, want) {
		return fmt.Errorf("got %v, want %v", got, want)
	}
	return nil
}

func collectives(ctx context.Context, c *client.Comm) error {
	rank := c.Rank()
	big := make([]float32, 1_000_000)
	for i := range big {
		big[i] = float32(i + rank)
	}
	tens, first, second, blocks := make([]int16, 3), []float64{0}, []float64{2.5}, make([]int64, 3*(rank+1))
	err := errors.Join(
		client.Allreduce(ctx, c, big, big, client.Sum, client.WithLabel("big")), same([]float32{big[0], big[999_999]}, 3, 3_000_000),
		client.Allgather(ctx, c, []int16{int16(10 * rank)}, tens), same(tens, 0, 10, 20),
		client.Bcast(ctx, c, first, 1), same(first, 7.5), client.Bcast(ctx, c, second, 2),
		client.Alltoallv(ctx, c, slices.Repeat([]int64{int64(rank)}, 6), client.Layout{Counts: []int{1, 2, 3}},
			blocks, client.Layout{Counts: slices.Repeat([]int{rank + 1}, 3)}),
		same(blocks[rank+1:][:1], 1))
	if err != nil {
		return err
	}
	ring, err := c.Cart(ctx, []int{3}, []bool{true})
	if err != nil {
		return err
	}
	halo := make([]uint8, 2)
	err = errors.Join(client.NeighborAlltoall(ctx, ring, []uint8{uint8(10 * rank), uint8(10*rank + 1)}, halo),
		same(halo, uint8((rank+2)%3*10+1), uint8((rank+1)%3*10)), ring.Close())
	if _, splitErr := c.Split(ctx, 0, 0); err != nil || splitErr != nil {
		return errors.Join(err, splitErr)
	}
	if rank == 2 { // it must not leave before rank 0 has its answer
		_, err := client.Recv(ctx, c, []int32{}, 0, 0)
		return err
	}
	doubled := make([]int32, 2)
	_, err = client.Sendrecv(ctx, c, []int32{3, 4}, 1, 0, doubled, 1, 0)
	return errors.Join(err, same(doubled, 6, 8), client.Send(ctx, c, []int32{}, 2, 0))
}
