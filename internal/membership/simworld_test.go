package membership_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rankmesh/rankmesh/internal/commit"
	"github.com/rankmesh/rankmesh/internal/fault"
	"github.com/rankmesh/rankmesh/internal/membership"
)

// A state is the job's state after some steps. A step's result is the state
// that follows, so two results for one state are a fork.
type state struct {
	steps int64
	next  *state
}

// main is the program that each process runs.
func (p *proc) main() {
	for p.Point("open"); !p.Online(); {
		p.Sleep(time.Second)
	}
	for _, q := range p.living() {
		if q.session != nil && q.self.Name == p.self.Name && !q.disturbed {
			p.exit() // Open refuses a name whose owner answers
			return
		}
	}
	p.state = &state{}
	p.session = p.store.Open(p, membership.Config{Job: "sim", Token: "token", Size: p.size, MinSize: p.minSize, Self: p.self, FailureTimeout: simTimeout})
	p.machine = commit.New(p)
	err := p.retry(func(ctx context.Context) error { return p.Reform(ctx, membership.Progress{}) })
	if err == nil {
		err = p.retry(p.machine.Start)
	}
	for err == nil && p.machine.Progress().Applied < p.steps {
		err = p.retry(p.step)
	}
	if err == nil {
		if err = p.retry(p.machine.Finish); err == nil && p.state.steps != p.steps {
			p.fail("%s finished with %d steps of %d", p.self.Name, p.state.steps, p.steps)
		}
	}
	p.logf("exits: %v", err)
	switch {
	case err == nil, errors.Is(err, commit.ErrLeft):
	case errors.Is(err, membership.ErrFinished):
		if got := p.machine.Progress(); got.HasState && got.Applied < p.steps && !p.disturbed {
			p.fail("%s was a member to the end, but missed the last step", p.self.Name)
		}
	case errors.Is(err, commit.ErrStateLost):
		p.note("lost the state")
		p.checkNoHolder()
	case !errors.Is(err, fault.ErrEvicted) || !p.disturbed:
		p.fail("%s failed: %v", p.self.Name, err)
	}
	if p.Point("close"); p.Online() {
		p.session.Expire()
	}
	p.exit()
}

// retry calls f again whenever the "cancel" fault has interrupted it.
func (p *proc) retry(f func(context.Context) error) error {
	for {
		ctx, cancel := context.WithCancel(context.Background())
		p.cancel = cancel
		err := f(ctx)
		interrupted := ctx.Err() != nil && (errors.Is(err, context.Canceled) || errors.Is(err, fault.ErrPeerLost) || errors.Is(err, fault.ErrAborted))
		if cancel(); !interrupted {
			return err
		}
	}
}

func (p *proc) step(ctx context.Context) error {
	var from, result *state
	err := p.machine.Step(ctx, func() error {
		from = p.state
		all, err := p.collective(ctx, "compute", share{state: from, result: &state{steps: from.steps + 1}})
		if err != nil {
			return err
		}
		if slices.ContainsFunc(all, func(s share) bool { return s.state != from }) {
			p.fail("ranks computed step %d from different states", from.steps+1)
		}
		result = all[0].result
		return nil
	}, func() error {
		p.logf("applies step %d", result.steps)
		switch {
		case p.state != from:
			p.fail("%s applied step %d twice, or to another state", p.self.Name, result.steps)
		case from.next != nil && from.next != result:
			p.fail("step %d was applied in two versions, so one is lost", result.steps)
		}
		from.next, p.state = result, result
		if p.checkpoints && result.steps%2 == 0 && result.steps < p.steps {
			p.saved = result
		}
		return nil
	})
	if got := p.machine.Progress(); got.HasState && got.Applied != p.state.steps {
		p.fail("%s counts %d steps but has applied %d", p.self.Name, got.Applied, p.state.steps)
	}
	return err
}

// checkNoHolder fails if the job gave up a state that a healthy rank holds.
func (p *proc) checkNoHolder() {
	for _, q := range p.living() {
		if q.machine != nil && !q.disturbed && !q.leaving && q.machine.Progress().HasState && q.mesh.order < p.mesh.order {
			p.fail("the job gave up its state although %s holds it", q.self.Name)
		}
	}
}

// A mesh is the links of one epoch.
type mesh struct {
	order   int
	members []membership.Member
	rounds  []map[*proc]share
	calls   map[*proc]int
	gone    map[*proc]bool // those that said goodbye
	failure error
	accuser map[*proc][]int
}

type share struct {
	state, result *state
	ballot        commit.Ballot
	offer         commit.Offer
}

// collective gathers a share from every rank. When an epoch fails, a call that
// all had entered may still succeed on any of them.
func (p *proc) collective(ctx context.Context, name string, own share) ([]share, error) {
	p.Point(name)
	m := p.mesh
	round := m.calls[p]
	if m.calls[p]++; round == len(m.rounds) {
		m.rounds = append(m.rounds, map[*proc]share{})
	}
	if m.failure != nil {
		return nil, m.failure
	}
	m.rounds[round][p] = own
	p.wakeAll()
	p.Point(name + " sent")
	for ; ; p.Sleep(simTimeout / 5) {
		if ctx.Err() != nil {
			p.Abort("cancelled")
			return nil, ctx.Err()
		}
		blocked := p.detect(m.rounds[round])
		if len(m.rounds[round]) == len(m.members) && !blocked && (m.failure == nil || p.Intn(2) == 0) {
			break
		}
		if m.failure != nil {
			return nil, m.failure
		}
	}
	var all []share
	for _, member := range m.members {
		all = append(all, m.rounds[round][p.procs[member.Incarnation-1]])
	}
	p.Point(name + " done")
	return all, nil
}

// detect fails the epoch as the links would, and reports whether one is cut.
func (p *proc) detect(round map[*proc]share) (blocked bool) {
	for rank, member := range p.mesh.members {
		q := p.procs[member.Incarnation-1]
		since, cut := p.cuts[pair(p, q)]
		_, sent := round[q]
		blocked = blocked || cut
		switch {
		case p.mesh.gone[q] && !sent:
			p.endEpoch(fault.ErrPeerLost)
		case q.dead, q.frozen && p.now-q.frozenAt > simTimeout, cut && p.now-since > simTimeout:
			if p.mesh.failure == nil {
				p.mesh.accuser[p] = []int{rank}
			}
			p.endEpoch(fault.ErrPeerLost)
		}
	}
	return blocked
}

func (p *proc) endEpoch(class error) {
	if p.mesh.failure == nil {
		p.mesh.failure = fault.New(class, "simulated")
		p.wakeAll()
	}
}

func (p *proc) Reform(ctx context.Context, progress membership.Progress) error {
	p.Point("reform")
	report := membership.Report{Progress: progress}
	if p.mesh != nil {
		p.mesh.gone[p], report.Unreachable = true, p.mesh.accuser[p]
		p.wakeAll()
	}
	switch {
	case p.planted == forgetHeld:
		report.Progress.Held = false
	case p.planted == countNewcomers && p.mesh != nil:
		report.Progress.HasState = true
	}
	e, err := p.session.Reform(ctx, report)
	if errors.Is(err, fault.ErrEvicted) {
		// An accuser may have to go in place of the last holder of state, or if
		// several ranks were silent to it, which looks like its own fault.
		disturbed := slices.DeleteFunc(slices.Clone(p.procs), func(q *proc) bool { return !q.disturbed && !q.dead })
		excused := len(report.Unreachable) > 0 && (!progress.HasState || len(disturbed) > 1)
		if p.note("evicted"); !p.disturbed && !excused {
			p.fail("%s was evicted although nothing happened to it", p.self.Name)
		}
	}
	if err != nil {
		return err
	}
	id := fmt.Sprint(e.Run, "/", e.Number)
	if p.meshes[id] == nil {
		p.meshes[id] = &mesh{order: len(p.meshes), members: e.Members, calls: map[*proc]int{}, gone: map[*proc]bool{}, accuser: map[*proc][]int{}}
	}
	p.epoch, p.mesh = e, p.meshes[id]
	p.logf("enters epoch %s of %d with %+v", id, len(e.Members), e.Verdict)
	if !slices.Equal(p.mesh.members, e.Members) || len(e.Members) < p.minSize || e.Number == 1 && len(e.Members) != p.size {
		p.fail("epoch %s has the members %v on one rank and %v on another", id, p.mesh.members, e.Members)
	}
	if progress.HasState && (!e.Verdict.HasState || e.Verdict.Applied < progress.Applied) {
		p.fail("%s has applied %d steps, but the verdict is %+v", p.self.Name, progress.Applied, e.Verdict)
	}
	if progress.Held && e.Verdict.Applied > progress.Applied {
		p.note("committed by verdict")
	} else if progress.Held {
		p.note("dropped by verdict")
	}
	p.Point("reformed")
	return nil
}

func (p *proc) Finish(ctx context.Context, progress membership.Progress) error {
	if p.Point("finish"); p.machine.Progress().Held {
		p.note("committed by the finished record")
	}
	return p.session.Finish(ctx, progress)
}

func (p *proc) Vote(ctx context.Context, b commit.Ballot) (commit.Ballot, error) {
	all, err := p.collective(ctx, "vote", share{ballot: b})
	for _, s := range all {
		b = commit.Ballot{Wanted: b.Wanted || s.ballot.Wanted, Leaving: b.Leaving || s.ballot.Leaving, Staying: b.Staying || s.ballot.Staying}
	}
	if p.planted == ignoreVote {
		return b, nil
	}
	return b, err
}

func (p *proc) Exchange(ctx context.Context, o commit.Offer) (offers []commit.Offer, err error) {
	all, err := p.collective(ctx, "exchange", share{offer: o})
	for _, s := range all {
		offers = append(offers, s.offer)
	}
	return offers, err
}

func (p *proc) Copy(ctx context.Context, donor int, receive bool) error {
	all, err := p.collective(ctx, "copy", share{state: p.state})
	if err == nil && receive {
		p.state = all[donor].state
	}
	return err
}

func (p *proc) Checkpoint() (int64, error) {
	if p.checkNoHolder(); p.state.steps == 0 {
		p.state = &state{} // a new history, should the job begin again from here
	}
	if p.saved == nil {
		return commit.NoCheckpoint, nil
	}
	return p.saved.steps, nil
}

func (p *proc) Restore(step int64) error {
	p.note("restored a checkpoint")
	p.state = &state{steps: step} // a new history, which may differ from the old
	return nil
}

func (p *proc) Ballot() commit.Ballot {
	return commit.Ballot{Wanted: p.session.Wanted(), Leaving: p.leaving, Staying: !p.leaving}
}

func (p *proc) Verdict() membership.Verdict              { return p.epoch.Verdict }
func (p *proc) Rank() int                                { return p.epoch.Rank }
func (p *proc) Failed() bool                             { return p.mesh.failure != nil && p.Intn(2) == 0 }
func (p *proc) Abort(string)                             { p.endEpoch(fault.ErrAborted) }
func (p *proc) Pause(_ context.Context, d time.Duration) { p.suspend(d, false) }
func (p *proc) Ready(context.Context) error              { return nil }
