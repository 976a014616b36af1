package survey

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/rankmesh/rankmesh/cmd/rankmesh/internal/bottleneck"
	rankmeshv1 "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
)

// stuckAfter is how old a call must be to need explaining. It also covers the
// skew between the moments at which the ranks answered.
const stuckAfter = time.Second

// Diagnose sums the job up in a sentence, and reports whether it is held up.
func (r *Report) Diagnose() (sentence string, stuck bool) {
	members := r.where(func(k *Rank) bool { return k.Number >= 0 })
	switch {
	case r.Finished:
		return "the job has finished", false
	case r.Epoch == 0 && r.Size > len(r.Ranks):
		return fmt.Sprintf("the job has not begun: %d of %d ranks are present", len(r.Ranks), r.Size), true
	case r.Epoch == 0:
		return fmt.Sprintf("the job has not begun: %s present", count(len(r.Ranks), "rank is", "ranks are")), true
	}
	silent := r.where(func(k *Rank) bool { return k.Number >= 0 && k.Status == nil && !k.Inaccessible })
	if len(silent) == len(members) {
		return fmt.Sprintf("no rank of epoch %d answers: the job has stopped, or cannot be reached from here", r.Epoch), true
	}
	if sentence := r.recovery(silent); sentence != "" {
		return sentence, true
	}
	if waiter := r.longestWaiter(); waiter != nil {
		return r.explainWait(waiter), true
	}
	if len(silent) > 0 {
		return subject(silent, "does not answer", "do not answer"), true
	}
	running := r.Running()
	switch {
	case running == 0:
		return "no running rank could be asked", false
	case running < len(members):
		return fmt.Sprintf("%d of %d ranks are known to be running, and none of them is held up", running, len(members)), false
	}
	sentence = count(running, "rank is", "ranks are") + " running, "
	switch speed := r.speed(); speed.Kind {
	case bottleneck.SlowRank:
		sentence += "at the pace of " + list(speed.blamed)
	case bottleneck.SlowLink:
		sentence += "at the pace of a slow link"
	default:
		sentence += "and no call is held up"
	}
	if spares := r.where(func(k *Rank) bool { return k.State() == "spare" }); len(spares) > 0 {
		sentence += "; " + count(len(spares), "spare waits", "spares wait")
	}
	return sentence, false
}

// Running counts the members that answer as running in the report's epoch.
func (r *Report) Running() int {
	return len(r.where(func(k *Rank) bool { return r.current(k) && k.State() == "running" }))
}

func (r *Report) where(test func(*Rank) bool) (ranks []*Rank) {
	for i := range r.Ranks {
		if test(&r.Ranks[i]) {
			ranks = append(ranks, &r.Ranks[i])
		}
	}
	return ranks
}

// current reports whether k has answered as a member of the report's epoch.
func (r *Report) current(k *Rank) bool { return k.Number >= 0 && k.Status.GetEpoch() == r.Epoch }

// numbered skips numbers that no member has.
func (r *Report) numbered(numbers ...int32) []*Rank {
	return r.where(func(k *Rank) bool { return k.Number >= 0 && slices.Contains(numbers, int32(k.Number)) })
}

// recovery explains an epoch that is over, and is empty for one that is not.
func (r *Report) recovery(silent []*Rank) string {
	over := r.where(func(k *Rank) bool { return r.current(k) && (k.State() == "failed" || k.State() == "reforming") })
	if len(over) == 0 {
		return ""
	}
	sentence := fmt.Sprintf("epoch %d is ending", r.Epoch)
	if i := slices.IndexFunc(over, func(k *Rank) bool { return k.Status.GetFailure() != "" }); i >= 0 {
		cause := strings.TrimPrefix(over[i].Status.GetFailure(), "rankmesh: ")
		sentence = fmt.Sprintf("epoch %d has failed (%s)", r.Epoch, escape(cause))
	}
	late := r.where(func(k *Rank) bool { return r.current(k) && (k.State() == "failed" || k.State() == "running") })
	switch {
	case len(late) > 0:
		return sentence + "; " + subject(late, "has", "have") + " not called Reform"
	case len(silent) > 0:
		return sentence + "; " + subject(silent, "does", "do") + " not answer, and the others wait to form the next"
	}
	return sentence + "; the ranks wait to form the next"
}

// longestWaiter returns the rank with the oldest call, if that is old enough.
// Collectives come first, since a receive may be posted long before it is due.
func (r *Report) longestWaiter() *Rank {
	var best *Rank
	for _, k := range r.where(func(k *Rank) bool { return r.current(k) && age(k.blocked()) >= stuckAfter }) {
		if best == nil || explainsMore(k.blocked(), best.blocked()) {
			best = k
		}
	}
	return best
}

func explainsMore(a, b *rankmeshv1.CallView) bool {
	if (a.GetSequence() > 0) != (b.GetSequence() > 0) {
		return a.GetSequence() > 0
	}
	return age(a) > age(b)
}

// blocked returns the call that best explains the rank's waiting, or nil.
func (r *Rank) blocked() *rankmeshv1.CallView {
	for _, call := range r.Status.GetCalls() {
		if call.GetSequence() > 0 && age(call) >= stuckAfter {
			return call
		}
	}
	return r.oldest()
}

// explainWait follows the waiting from rank to rank, across communicators, to
// a rank that waits for nobody or back to one that it has passed.
func (r *Report) explainWait(waiter *Rank) string {
	passed := make(map[*Rank]bool)
	for {
		passed[waiter] = true
		call := waiter.blocked()
		culprits, sentence := r.blame(waiter, call)
		free := slices.ContainsFunc(culprits, func(k *Rank) bool { return age(k.blocked()) < stuckAfter })
		if len(culprits) == 0 || free {
			return sentence
		}
		if waiter = culprits[0]; passed[waiter] {
			return fmt.Sprintf("the ranks wait for each other: %s, while %s is in %s", sentence, who(waiter), callName(waiter.blocked()))
		}
	}
}

// blame names those for whom the waiter's call waits, and returns the ones
// whose own calls may explain it further.
func (r *Report) blame(waiter *Rank, call *rankmeshv1.CallView) ([]*Rank, string) {
	name, waited := callName(call), formatDuration(age(call))
	awaited := r.numbered(call.GetWaitingFor()...)
	if call.GetSequence() == 0 {
		sentence := fmt.Sprintf("%s has waited %s in a send or receive", who(waiter), waited)
		if len(awaited) > 0 {
			sentence += " for " + list(awaited)
		}
		return awaited, sentence
	}

	waiters := r.where(func(k *Rank) bool {
		return r.current(k) && slices.ContainsFunc(k.Status.GetCalls(), func(c *rankmeshv1.CallView) bool {
			return c.GetCommunicator() == call.GetCommunicator() && c.GetSequence() == call.GetSequence()
		})
	})
	tail := fmt.Sprintf("%s; %s waited %s", name, count(len(waiters), "rank has", "ranks have"), waited)
	var absent, silent, inaccessible []*Rank
	for _, k := range r.numbered(waiter.communicator(call).GetMembers()...) {
		switch {
		case k.Inaccessible:
			inaccessible = append(inaccessible, k)
		case k.Status == nil:
			silent = append(silent, k)
		case !slices.Contains(waiters, k) && (!r.current(k) || k.communicator(call).GetCalls() < call.GetSequence()):
			absent = append(absent, k)
		}
	}
	if call.HeldUpBy != nil {
		awaited = r.numbered(call.GetHeldUpBy())
	}
	switch {
	case len(silent) > 0:
		return nil, subject(silent, "does", "do") + " not answer in " + tail
	case len(absent) > 0:
		return absent, subject(absent, "has", "have") + " not entered " + tail
	case len(inaccessible) == 0:
		return nil, fmt.Sprintf("every rank has entered %s, which has run for %s", name, waited)
	case len(awaited) > 0:
		return nil, subject(awaited, "holds", "hold") + " up " + tail
	}
	return nil, fmt.Sprintf("%s has waited %s in %s", who(waiter), waited, name)
}

// communicator returns the rank's view of the call's communicator, or nil.
func (r *Rank) communicator(call *rankmeshv1.CallView) *rankmeshv1.CommunicatorView {
	for _, c := range r.Topology.GetCommunicators() {
		if c.GetId() == call.GetCommunicator() {
			return c
		}
	}
	return nil
}
