//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/rankmesh/rankmesh/internal/measure/procfs"
	"github.com/rankmesh/rankmesh/internal/testing/testbed"
)

const (
	// Faults pause after this long without a step, so that a job which merely
	// cannot keep up with them is not taken for a hung one.
	mercy = 15 * time.Second
	hang  = time.Minute
)

// A member is a process and what it has reported.
type member struct {
	*testbed.Process
	read        int // lines
	last, usage testbed.Event
	thaw        time.Time // zero unless frozen
	mayEnd      bool
}

// A storm injects the faults. One rank, the witness, is spared: it keeps the
// state alive, and lives long enough to show a leak.
type storm struct {
	options
	cluster *testbed.Cluster
	random  *rand.Rand
	ledger  *ledger
	slots   []*member // by name; nil where there is no process
	witness int
	counts  map[string]int
	diary   []byte

	progress time.Time // when the newest step was read
	stall    time.Duration
}

func newStorm(o options, c *testbed.Cluster) *storm {
	return &storm{
		options: o, cluster: c, random: rand.New(rand.NewPCG(o.seed, 0)), ledger: newLedger(),
		slots: make([]*member, o.ranks), witness: o.ranks / 2, counts: map[string]int{}, progress: time.Now(),
	}
}

func (s *storm) run(ctx context.Context) error {
	before, err := s.settle(ctx)
	if err != nil {
		return err
	}
	start := time.Now()
	for i := range s.faults {
		due := time.Now().Add(500*time.Millisecond + time.Duration(s.random.Int64N(int64(1500*time.Millisecond))))
		if err := s.until(ctx, "take a step", func() bool { return time.Now().After(due) && time.Since(s.progress) < mercy }); err != nil {
			return err
		}
		if err := s.strike(); err != nil {
			return err
		}
		if (i+1)%50 == 0 {
			fmt.Printf("%d faults: step %d, epoch %d\n", i+1, s.ledger.newest.Step, s.ledger.newest.Epoch)
		}
	}
	end := time.Now()
	after, err := s.settle(ctx)
	if err != nil {
		return err
	}
	if err := s.finish(ctx); err != nil {
		return err
	}
	fmt.Printf("%d kills, %d freezes and %d newcomers in %v, over %d epochs\n",
		s.counts["kill"], s.counts["freeze"], s.counts["add"], end.Sub(start).Round(time.Second), s.ledger.newest.Epoch)
	fmt.Printf("%d steps, each applied once, with equal state on all ranks\n", s.ledger.newest.Step)
	fmt.Printf("%.0f%% of the time went into committed steps; the longest stall was %v\n\n",
		100*s.ledger.share(start, end), s.stall.Round(100*time.Millisecond))
	return compareUsage(before, after)
}

// strike injects one fault of those that are possible now.
func (s *storm) strike() error {
	var free, running, living []int
	for i, m := range s.slots {
		switch {
		case m == nil:
			free = append(free, i)
		case i == s.witness:
		case m.thaw.IsZero():
			running, living = append(running, i), append(living, i)
		default:
			living = append(living, i)
		}
	}
	candidates := map[string][]int{"add": free, "kill": living, "freeze": running}
	possible := slices.DeleteFunc([]string{"add", "kill", "freeze"}, func(f string) bool { return len(candidates[f]) == 0 })
	fault := possible[s.random.IntN(len(possible))]
	i := candidates[fault][s.random.IntN(len(candidates[fault]))]
	s.counts[fault]++
	s.note(fault, i)
	switch m := s.slots[i]; fault {
	case "kill":
		m.mayEnd, s.slots[i] = true, nil
		m.Kill()
		return s.read(m)
	case "freeze":
		m.Signal(syscall.SIGSTOP)
		m.thaw = time.Now().Add(time.Duration(s.random.Int64N(int64(2 * s.failureTimeout))))
		return nil
	}
	return s.add(i)
}

func (s *storm) note(what string, slot int) {
	s.diary = fmt.Appendf(s.diary, "%s %s %s\n", time.Now().Format(time.RFC3339Nano), what, testbed.RankName(slot))
}

func (s *storm) add(i int) error {
	job := testbed.Job{Name: "chaos", Size: s.ranks, Min: 1, Env: []string{"GOMAXPROCS=1", "RANKMESH_FAILURE_TIMEOUT=" + s.failureTimeout.String()}}
	p, err := s.cluster.StartTestRank(job, i, "join", "train")
	s.slots[i] = &member{Process: p}
	return err
}

// until follows the ranks, and thaws those that are due, until done.
func (s *storm) until(ctx context.Context, goal string, done func() bool) error {
	for start := time.Now(); ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
		for i, m := range s.slots {
			if m == nil {
				continue
			}
			if !m.thaw.IsZero() && time.Now().After(m.thaw) {
				s.note("thaw", i)
				m.Signal(syscall.SIGCONT)
				m.thaw = time.Time{}
			}
			if err := s.read(m); err != nil {
				return err
			}
		}
		if done() {
			return nil
		}
		if time.Since(start) > hang {
			return fmt.Errorf("the job hangs at step %d: it did not %s within %v", s.ledger.newest.Step, goal, hang)
		}
	}
	return ctx.Err()
}

// read takes in what a process has printed since the last time.
func (s *storm) read(m *member) error {
	ended, lines := m.Ended(), m.Lines()
	for _, line := range lines[m.read:] {
		switch e, _ := testbed.ParseEvent(line); e.What {
		case testbed.Failed:
			return m.Errorf("failed")
		case testbed.Usage:
			m.usage = e
		case testbed.Applied:
			if newest := s.ledger.newest; e.Step > newest.Step {
				s.progress = time.Now()
				if newest.Step > 0 {
					s.stall = max(s.stall, e.At.Sub(newest.At))
				}
			}
			if err := s.ledger.record(m.last, e); err != nil {
				return m.Errorf("%v", err)
			}
			m.last = e
		}
	}
	m.read = len(lines)
	if ended && !m.mayEnd {
		return m.Errorf("ended by itself")
	}
	return nil
}

func (s *storm) all(holds func(*member) bool) bool {
	return !slices.ContainsFunc(s.slots, func(m *member) bool { return !holds(m) })
}

type usage struct{ goroutines, descriptors, heap int }

// settle fills the world, lets it run undisturbed, and returns what the witness then uses.
func (s *storm) settle(ctx context.Context) (usage, error) {
	for i, m := range s.slots {
		if m == nil {
			s.note("add", i)
			if err := s.add(i); err != nil {
				return usage{}, err
			}
		}
	}
	// Whatever belongs to earlier epochs has had a failure timeout to go.
	epoch, since := int64(0), time.Now()
	if err := s.until(ctx, "take in all ranks", func() bool {
		if !s.all(func(m *member) bool { return m.thaw.IsZero() && m.last.Size == s.ranks && m.last.Epoch == epoch }) {
			epoch, since = s.ledger.newest.Epoch, time.Now()
		}
		return s.progress.Sub(since) > s.failureTimeout
	}); err != nil {
		return usage{}, err
	}
	w, asked := s.slots[s.witness], time.Now()
	w.Tell("usage")
	if err := s.until(ctx, "report its usage", func() bool { return w.usage.At.After(asked) }); err != nil {
		return usage{}, err
	}
	descriptors, err := procfs.Descriptors(w.PID())
	return usage{w.usage.Goroutines, descriptors, w.usage.HeapBytes}, err
}

func (s *storm) finish(ctx context.Context) error {
	for _, m := range s.slots {
		m.mayEnd = true
	}
	s.slots[s.witness].Tell("finish")
	if err := s.until(ctx, "finish", func() bool { return s.all((*member).Ended) }); err != nil {
		return err
	}
	var errs []error
	for _, m := range s.slots {
		errs = append(errs, s.read(m), m.Succeed(ctx))
	}
	if !s.all(func(m *member) bool { return m.last.Step == s.ledger.newest.Step }) {
		errs = append(errs, fmt.Errorf("some ranks finished before step %d", s.ledger.newest.Step))
	}
	return errors.Join(append(errs, s.ledger.complete())...)
}

// compareUsage allows for what comes and goes within a step, and for caches
// that fill as worlds of other sizes are seen.
func compareUsage(before, after usage) error {
	table := testbed.NewTable("the spared rank", "goroutines", "descriptors", "live heap")
	table.Add("before", strconv.Itoa(before.goroutines), strconv.Itoa(before.descriptors), testbed.Mebibytes(before.heap))
	table.Add("after", strconv.Itoa(after.goroutines), strconv.Itoa(after.descriptors), testbed.Mebibytes(after.heap))
	fmt.Print(table)
	if after.goroutines > before.goroutines+10 || after.descriptors > before.descriptors+2 || after.heap > before.heap+4<<20 {
		return errors.New("the spared rank's resources grew")
	}
	return nil
}
