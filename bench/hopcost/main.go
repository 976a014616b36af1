//go:build linux

// Hopcost runs `rankmesh bench` as a rank and as the driver of a served rank,
// in turns on loopback, and prints a table of the medians.
package main

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/rankmesh/rankmesh/internal/measure/timing"
	"github.com/rankmesh/rankmesh/internal/testing/testbed"
)

// The ways in which bench reaches its job.
const (
	joined = iota
	socket
	loopback
	ways
)

type comparison struct {
	ranks, repeats int
	op, sizes      string

	cluster  *testbed.Cluster
	rankmesh string
	dir      string

	bytes []int
	usec  map[int]*[ways][]float64 // by bytes
}

func main() {
	c := comparison{usec: map[int]*[ways][]float64{}}
	cmd := &cobra.Command{
		Use:     "hopcost",
		Short:   "Time a collective from Join, and through served ranks",
		Example: "  go run ./bench/hopcost --bytes 256,16M",
		Args:    cobra.NoArgs,
	}
	cmd.Flags().IntVar(&c.ranks, "ranks", 2, "ranks, all on this machine")
	cmd.Flags().IntVar(&c.repeats, "repeats", 3, "runs of each way")
	cmd.Flags().StringVar(&c.op, "op", "allreduce", "one collective")
	cmd.Flags().StringVar(&c.sizes, "bytes", "256,64K,1M,16M", "sizes, as `rankmesh bench` takes them")
	testbed.Main(cmd, func(ctx context.Context) (err error) {
		if c.ranks < 1 || c.repeats < 1 || strings.Contains(c.op, ",") || c.op == "all" {
			return errors.New("want at least 1 of --ranks and of --repeats, and one --op")
		}
		programs, err := testbed.Build(ctx, testbed.Rankmesh)
		if err != nil {
			return err
		}
		defer programs.Remove()
		c.rankmesh = programs.Path(testbed.Rankmesh)
		c.dir = filepath.Dir(c.rankmesh)
		if c.cluster, err = testbed.NewCluster(ctx, programs, 0, ""); err != nil {
			return err
		}
		defer c.cluster.Close()
		for run := range ways * c.repeats {
			job := testbed.Job{Name: fmt.Sprint("hopcost-", run), Size: c.ranks}
			if err := c.measure(ctx, job, (run+run/ways)%ways); err != nil { // none always goes first
				return err
			}
		}
		c.print()
		return nil
	})
}

func (c *comparison) measure(ctx context.Context, job testbed.Job, way int) error {
	var benches []*testbed.Process
	for i := range c.ranks {
		driver := job
		if way != joined {
			path := filepath.Join(c.dir, fmt.Sprintf("%s-%d.sock", job.Name, i))
			served := job
			served.Env = []string{"RANKMESH_SOCKET=" + path}
			rank, err := c.cluster.StartRank(served, i, c.rankmesh, "serve")
			if err != nil {
				return err
			}
			defer rank.Signal(syscall.SIGKILL)
			serving, err := rank.Await(ctx, `msg=serving address=(\S+)`)
			if err != nil {
				return err
			}
			driver.Env = []string{"RANKMESH_TARGET=" + [ways]string{socket: path, loopback: serving[1]}[way]}
		}
		p, err := c.cluster.StartRank(driver, i, c.rankmesh, "bench", "--csv", "--op", c.op, "--bytes", c.sizes)
		if err != nil {
			return err
		}
		benches = append(benches, p)
	}
	for _, p := range benches {
		if err := p.Succeed(ctx); err != nil {
			return err
		}
	}
	return c.record(benches[0], way)
}

func (c *comparison) record(first *testbed.Process, way int) error {
	found := false
	for _, line := range first.Lines() {
		fields := strings.Split(line, ",")
		if len(fields) != 4 {
			continue
		}
		bytes, err1 := strconv.Atoi(fields[2])
		usec, err2 := strconv.ParseFloat(fields[3], 64)
		if err1 != nil || err2 != nil {
			continue
		}
		if c.usec[bytes] == nil {
			c.bytes, c.usec[bytes] = append(c.bytes, bytes), new([ways][]float64)
		}
		c.usec[bytes][way], found = append(c.usec[bytes][way], usec), true
	}
	if !found {
		return first.Errorf("printed no times")
	}
	return nil
}

func (c *comparison) print() {
	table := testbed.NewTable(fmt.Sprintf("%s on %d ranks", c.op, c.ranks), "Join, µs", "Unix socket, µs", "ratio", "loopback TCP, µs", "ratio")
	for _, bytes := range c.bytes {
		direct := timing.Median(c.usec[bytes][joined])
		row := []string{timing.FormatBytes(bytes), fmt.Sprintf("%.0f", direct)}
		for _, runs := range c.usec[bytes][socket:] {
			row = append(row, fmt.Sprintf("%.0f", timing.Median(runs)), fmt.Sprintf("%.1f", timing.Median(runs)/direct))
		}
		table.Add(row...)
	}
	fmt.Print(table)
}
