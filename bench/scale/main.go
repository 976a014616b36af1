//go:build linux

// Scale measures what a job of many processes on this machine costs: the time
// to form, a rank's memory, descriptors and idle CPU, and the time to survive a death.
package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/rankmesh/rankmesh/internal/measure/procfs"
	"github.com/rankmesh/rankmesh/internal/measure/timing"
	"github.com/rankmesh/rankmesh/internal/testing/testbed"
)

type experiment struct {
	programs *testbed.Programs
	sizes    []int
	bytes    string
	idle     time.Duration
}

func main() {
	var x experiment
	cmd := &cobra.Command{
		Use:     "scale",
		Short:   "Measure jobs of many processes on loopback",
		Example: "  go run ./bench/scale --ranks 8,32,128",
		Args:    cobra.NoArgs,
	}
	cmd.Flags().IntSliceVar(&x.sizes, "ranks", []int{8, 32, 128}, "sizes of job")
	cmd.Flags().StringVar(&x.bytes, "bytes", "1M", "size of the allreduce")
	cmd.Flags().DurationVar(&x.idle, "idle", 5*time.Second, "how long to watch idle ranks")
	testbed.Main(cmd, x.run)
}

func (x *experiment) run(ctx context.Context) (err error) {
	if slices.Min(x.sizes) < 2 || x.idle <= 0 {
		return errors.New("--ranks must be at least 2, and --idle above zero")
	}
	if x.programs, err = testbed.Build(ctx, testbed.Rankmesh, testbed.TestRank); err != nil {
		return err
	}
	defer x.programs.Remove()
	table := testbed.NewTable("ranks", "start and form", "first allreduce", "leave",
		"private memory", "peak resident", "descriptors", "idle CPU", "death to next sum")
	for _, size := range x.sizes {
		row, err := x.measure(ctx, size)
		if err != nil {
			fmt.Print(table)
			return fmt.Errorf("%d ranks: %w", size, err)
		}
		table.Add(row...)
	}
	fmt.Print(table)
	fmt.Println("\nTimes are the slowest rank's. Memory, descriptors and CPU are the median rank's, after an allreduce of", x.bytes+".")
	return nil
}

func (x *experiment) measure(ctx context.Context, size int) ([]string, error) {
	ctx, cancel := context.WithTimeout(ctx, x.idle+3*time.Minute)
	defer cancel()
	c, err := testbed.NewCluster(ctx, x.programs, 0, "")
	if err != nil {
		return nil, err
	}
	defer c.Close()

	start := time.Now()
	job := testbed.Job{Name: "scale", Size: size, Min: size - 1, Env: []string{"GOMAXPROCS=1"}}
	ranks, err := c.StartTestRanks(job, "join")
	if err != nil {
		return nil, err
	}
	formed, err := testbed.Expect(ctx, testbed.Formed, ranks...)
	if err != nil {
		return nil, err
	}
	first, err := timed(ctx, "allreduce "+x.bytes, testbed.Reduced, ranks)
	if err != nil {
		return nil, err
	}
	costs, err := x.costs(ranks)
	if err != nil {
		return nil, err
	}

	victim := size / 2
	survivors := testbed.Without(ranks, victim)
	death := time.Now()
	ranks[victim].Signal(syscall.SIGKILL)
	for _, step := range [][2]string{{"allreduce 4", testbed.Failed}, {"reform", testbed.Formed}, {"allreduce " + x.bytes, testbed.Reduced}} {
		if _, err := testbed.Ask(ctx, step[0], step[1], survivors...); err != nil {
			return nil, err
		}
	}
	survived := time.Since(death)
	leave, err := timed(ctx, "close", testbed.Done, survivors)
	ms := testbed.Milliseconds
	return slices.Concat(
		[]string{strconv.Itoa(size), ms(testbed.Latest(formed).Sub(start)), ms(first), ms(leave)}, costs, []string{ms(survived)}), err
}

func timed(ctx context.Context, command, outcome string, ranks []*testbed.Process) (time.Duration, error) {
	start := time.Now()
	events, err := testbed.Ask(ctx, command, outcome, ranks...)
	return testbed.Latest(events).Sub(start), err
}

// costs returns the median rank's memory, descriptors and share of a core while idle.
func (x *experiment) costs(ranks []*testbed.Process) ([]string, error) {
	var errs []error
	read := func(f func(pid int) (int, error)) (values []int) {
		for _, p := range ranks {
			v, err := f(p.PID())
			values, errs = append(values, v), append(errs, err)
		}
		return values
	}
	memory := func(field string) string {
		return testbed.Mebibytes(timing.Median(read(func(pid int) (int, error) { return procfs.Memory(pid, field) })))
	}
	cpu := func(pid int) (int, error) {
		used, err := procfs.CPU(pid)
		return int(used), err
	}
	private, peak := memory("RssAnon"), memory("VmHWM")
	start, before := time.Now(), read(cpu)
	time.Sleep(x.idle)
	elapsed, used := time.Since(start), read(cpu)
	for i := range used {
		used[i] -= before[i]
	}
	return []string{
		private, peak, strconv.Itoa(timing.Median(read(procfs.Descriptors))),
		fmt.Sprintf("%.2f%%", 100*float64(timing.Median(used))/float64(elapsed)),
	}, errors.Join(errs...)
}
