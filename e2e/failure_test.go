//go:build linux

package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/rankmesh/rankmesh/internal/testing/testbed"
)

func send(p *testbed.Process, sig syscall.Signal) func() error {
	return func() error { return syscall.Kill(p.PID(), sig) }
}

func TestAJobRecoversTwiceEvenFromRankZero(t *testing.T) {
	b := newBed(t)
	ranks := b.form(b.cluster(0), testbed.Job{Name: "twice", Size: 4, Min: 2})
	b.ask("loop 64K", testbed.Reduced, ranks...)
	ranks = b.survive(ranks, 2, send(ranks[2], syscall.SIGKILL))
	b.survive(ranks, 0, send(ranks[0], syscall.SIGKILL))
}

func TestAFrozenRankIsFencedOutWhenItWakes(t *testing.T) {
	b := newBed(t)
	ranks := b.form(b.cluster(0), testbed.Job{Name: "frozen", Size: 4, Min: 3, Env: []string{quickFailure}})
	sleeper, others := ranks[1], testbed.Without(ranks, 1)
	b.undisturbed(ranks...)
	sleeper.Signal(syscall.SIGSTOP)
	for _, e := range b.ask("allreduce 64K", testbed.Failed, others...) {
		b.mentions(e.Class+" "+e.Culprit, "peer lost rank-1")
	}
	b.ask("reform", testbed.Formed, others...)

	sleeper.Signal(syscall.SIGCONT)
	b.ask("allreduce 64K", testbed.Failed, sleeper)
	b.mentions(b.ask("reform", testbed.Failed, sleeper)[0].Class, "evicted")
	for _, e := range b.ask("allreduce 64K", testbed.Reduced, others...) {
		if e.Size != 3 || e.Epoch != 2 {
			t.Errorf("the others are %d in epoch %d, want 3 in epoch 2", e.Size, e.Epoch)
		}
	}
}

// Ranks dial most links when they first need them, and both ends may be the one to dial.
func TestARankLostBeforeTheFirstCallIsNamed(t *testing.T) {
	for _, sig := range []syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP} {
		for _, victim := range []int{0, 3} {
			t.Run(fmt.Sprint(unix.SignalName(sig), " ", victim), func(t *testing.T) {
				b := newBed(t)
				ranks := b.form(b.cluster(0), testbed.Job{Name: "early", Size: 4, Env: []string{quickFailure}})
				ranks[victim].Signal(sig)
				for _, e := range b.ask("allreduce 256", testbed.Failed, testbed.Without(ranks, victim)...) {
					b.mentions(e.Class+" "+e.Culprit, "peer lost "+ranks[victim].Name)
					b.mentions(e.Error, ranks[victim].Name)
				}
			})
		}
	}
}

func TestASecondDeathDuringReform(t *testing.T) {
	b := newBed(t)
	c := b.cluster(0)
	ranks := b.form(c, testbed.Job{Name: "second", Size: 4, Min: 2})
	ranks[3].Kill()
	b.ask("allreduce 256", testbed.Failed, ranks[:3]...)
	// The others now wait for rank 0's report, which never comes.
	ranks[1].Tell("reform")
	ranks[2].Tell("reform")
	b.eventually("rank-0 was awaited", func() bool { return strings.Contains(b.describe(c, "second").Waiting, "rank-0") })
	ranks[0].Kill()
	b.expect(testbed.Formed, ranks[1:3]...)
	if e := b.ask("allreduce 256", testbed.Reduced, ranks[1:3]...)[0]; e.Size != 2 {
		t.Errorf("%d ranks carried on, want 2", e.Size)
	}
}
