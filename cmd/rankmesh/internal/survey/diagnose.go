package survey

import (
	"fmt"
	"slices"
	"strings"

	"github.com/rankmesh/rankmesh/cmd/rankmesh/internal/bottleneck"
)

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
