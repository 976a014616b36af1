package launch

import (
	"context"
	"fmt"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// reportTime is the time that survivors get to report a fatal failure
	// themselves, before they are asked to stop.
	reportTime = time.Second
	// A rank that ran for this long before it failed is not in a crash loop.
	steady = 10 * time.Second
	// A rank's k-th restart in a row waits 2^(k-1) times this, up to steady.
	firstBackoff = 100 * time.Millisecond
)

// A supervisor starts the ranks and decides what each exit means. Only the
// goroutine that calls run touches its fields.
type supervisor struct {
	job     Job
	cleaner *cleaner
	etcd    string
	out     *console

	running    map[int]*process
	restarts   []int // per rank, in a row
	pending    int   // restarts waiting out their back-off
	succeeded  map[int]bool
	lastExit   *Error // how the latest rank ended, even if well
	stopReason *Error // why the job is being stopped, if it is
	signalled  bool
	polling    bool // a read of etcd is under way
	findings   int  // reads in a row that found ranks stuck

	events  chan func()
	done    chan struct{}
	killNow chan struct{}
	killAll func() // closes killNow
}

func newSupervisor(job Job, c *cleaner, etcd string) *supervisor {
	killNow := make(chan struct{})
	return &supervisor{
		job: job, cleaner: c, etcd: etcd,
		out:       &console{stdout: job.Stdout, stderr: job.Stderr},
		running:   map[int]*process{},
		succeeded: map[int]bool{},
		restarts:  make([]int, job.Size),
		events:    make(chan func()),
		done:      make(chan struct{}),
		killNow:   killNow,
		killAll:   sync.OnceFunc(func() { close(killNow) }),
	}
}

func (s *supervisor) run(ctx context.Context, signals <-chan os.Signal) error {
	defer close(s.done)
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { s.post(func() { s.interrupt(syscall.SIGTERM) }) })

	if s.job.Verbose {
		s.out.say("RANKMESH_JOB=%s RANKMESH_ETCD=%s", jobName(), s.etcd)
	}
	for rank := range s.job.Size {
		s.start(rank)
	}
	ticker := time.NewTicker(pollPeriod)
	defer ticker.Stop()
	for len(s.running) > 0 || s.pending > 0 && s.stopReason == nil {
		select {
		case event := <-s.events:
			event()
		case sig := <-signals:
			if sig, ok := sig.(syscall.Signal); ok {
				s.relaySignal(sig)
			}
		case <-ticker.C:
			s.pollMembers(ctx)
		}
	}
	if s.stopReason != nil {
		return s.stopReason
	}
	return nil
}

// post has the supervising goroutine run event, unless the job is over.
func (s *supervisor) post(event func()) {
	select {
	case s.events <- event:
	case <-s.done:
	}
}

func (s *supervisor) after(d time.Duration, event func()) {
	time.AfterFunc(d, func() { s.post(event) })
}

func (s *supervisor) start(rank int) {
	if s.stopReason != nil {
		return
	}
	p, err := startProcess(&s.job, rank, s.job.environment(rank, s.etcd), s.out)
	if err != nil {
		s.fail(&Error{Reason: fmt.Sprintf("cannot start %s: %v", rankName(rank), err), Status: 126})
		return
	}
	s.cleaner.watch(p.pid())
	s.running[rank] = p
	if s.job.Verbose {
		s.out.say("%s is process %d", rankName(rank), p.pid())
	}
	go func() {
		p.wait(s.job.Grace, s.killNow)
		s.post(func() { s.ended(p) })
	}()
}

func (s *supervisor) ended(p *process) {
	s.cleaner.forget(p.pid())
	delete(s.running, p.rank)
	failure := p.outcome()
	s.lastExit = failure
	switch {
	case p.isStopping():
	case failure.Status == 0:
		s.succeeded[p.rank] = true
	case s.stopReason != nil:
		// Ranks that fail together are reaped in any order, so this may be the first cause.
		s.out.say("%v", failure)
	case s.job.Restart && s.restart(p, failure):
	case s.left() >= s.job.Min:
		s.out.say("%v; carrying on with %d of %d ranks", failure, s.left(), s.job.Size)
	case s.job.Min < s.job.Size:
		failure.Reason += fmt.Sprintf(", which leaves %d ranks, fewer than --min %d", s.left(), s.job.Min)
		s.fail(failure)
	default:
		s.fail(failure)
	}
}

// alive counts the ranks that run or are about to.
func (s *supervisor) alive() int { return len(s.running) + s.pending }

// left counts the ranks that have succeeded or still may.
func (s *supervisor) left() int { return len(s.succeeded) + s.alive() }

// restart schedules p's replacement, unless the rank is in a crash loop.
func (s *supervisor) restart(p *process, failure *Error) bool {
	count := &s.restarts[p.rank]
	if time.Since(p.started) >= steady {
		*count = 0
	}
	if *count >= s.job.MaxRestarts {
		failure.Reason += fmt.Sprintf(" after %d restarts in a row (--max-restarts)", *count)
		return false
	}
	s.out.say("%v; restarting it", failure)
	s.pending++
	s.after(min(firstBackoff<<min(*count, 10), steady), func() {
		s.pending--
		s.start(p.rank)
	})
	*count++
	return true
}

func (s *supervisor) fail(cause *Error) {
	if len(s.running) > 0 {
		s.out.say("%v; stopping the other ranks", cause)
	}
	s.stopReason = &Error{Reason: "the job failed: " + cause.Reason, Status: cause.Status}
	s.after(reportTime, func() {
		if !s.signalled {
			s.stopAll(syscall.SIGTERM)
		}
	})
}

func (s *supervisor) stopAll(sig syscall.Signal) {
	for _, p := range s.running {
		p.stop(sig)
	}
}

func (s *supervisor) relaySignal(sig syscall.Signal) {
	switch sig {
	case syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGCONT, syscall.SIGTSTP:
		for _, p := range s.running {
			p.signal(sig)
		}
		if sig == syscall.SIGTSTP { // having caught it, we must stop ourselves
			_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
		}
	default:
		// `timeout` and closing terminals send their signal twice; only a person repeats Ctrl-C.
		if s.signalled && sig == syscall.SIGINT {
			s.killAll()
		}
		s.interrupt(sig)
	}
}

func (s *supervisor) interrupt(sig syscall.Signal) {
	if s.signalled {
		return
	}
	s.signalled = true
	if s.stopReason == nil {
		s.stopReason = &Error{Reason: "the job was stopped by " + unix.SignalName(sig), Status: 128 + int(sig)}
	}
	s.stopAll(sig)
}
