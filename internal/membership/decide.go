package membership

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"
)

// A view is all that the coordinator knows. Any of it may be out of date: that can
// leave a member out of an epoch, but never lose a committed step.
type view struct {
	self    Member
	record  *record          // nil before a job's first run
	entries map[string]entry // by name, the coordinator's own included
	probes  map[uint64]probe // by incarnation
	now     time.Time
	since   time.Time // when the coordinator began to wait
	timeout time.Duration
}

// A decision is the next record, or else the reason to wait.
type decision struct {
	next     *record // without its random fields, if it starts a run
	status   string
	ending   epochID // the epoch whose members should reform
	idleOnly bool    // only the idle ones should
	refused  []refusal
	ask      []Member // those worth probing
}

// decide is the rule for the next epoch. It is a pure function.
func decide(v view) decision {
	var d decision
	c := v.census(&d)
	switch {
	case len(c.reported)+len(c.awaited) == 0:
		v.startRun(&d)
	case v.record.Finished:
		d.status = "waiting for the ranks of the finished run to exit: " + listNames(append(c.awaited, names(c.reported)...))
	default:
		v.continueRun(&d, c)
	}
	return d
}

// A census sorts the recorded members that are not gone.
type census struct {
	reported []entry
	awaited  []string
	alive    bool // one of them is known to be running
}

func (v view) census(d *decision) census {
	if v.record == nil {
		return census{}
	}
	inside := v.record.rank(v.self) >= 0
	c := census{alive: inside}
	for _, s := range v.record.Members {
		e, registered := v.entries[s.Name]
		if registered && e.Incarnation != s.Incarnation {
			continue // a namesake has replaced it
		}
		reported := registered && e.Report != nil && e.Report.epochID == v.record.epochID
		// A coordinator that is a member trusts the others' reports, so that a
		// firewall around it cannot drop them. One that is not may be reading
		// the entries of a crashed run, and probes.
		if reported && inside {
			c.reported = append(c.reported, e)
			continue
		}
		d.ask = append(d.ask, s.Member)
		p := v.probes[s.Incarnation]
		c.alive = c.alive || p.presence == Present
		switch {
		case p.presence == Gone:
		case reported && p.answered:
			c.reported = append(c.reported, e)
		case registered || !p.answered:
			c.awaited = append(c.awaited, s.Name)
		case p.presence == Present && (!inside || v.now.Sub(v.since) < 2*v.timeout):
			// It has lost only its lease, and gets time to register again.
			c.awaited = append(c.awaited, s.Name)
		}
	}
	return c
}

// newcomers returns the newcomers that may join, in order, and whether that
// list is final. It refuses the ones that never can.
func (v view) newcomers(d *decision, running, certain bool) (fit []entry, final bool) {
	want, whose := v.entries[v.self.Name].terms, fmt.Sprintf("rank %q", v.self.Name)
	if running {
		want, whose = v.record.terms, "the running job"
	}
	admitted := map[uint64]bool{}
	if v.record != nil {
		for _, s := range v.record.Members {
			admitted[s.Incarnation] = true
		}
	}
	var all []entry
	for _, e := range v.entries {
		if e.Joining && !admitted[e.Incarnation] {
			all = append(all, e)
		}
	}
	slices.SortFunc(all, byName)
	final = true
	for _, e := range all {
		if !want.admits(e.terms, running) {
			if certain {
				d.refused = append(d.refused, mismatch(e, want, whose))
			}
			continue
		}
		if e.Incarnation == v.self.Incarnation {
			fit = append(fit, e)
			continue
		}
		// An entry outlives a crashed process by the length of its lease.
		d.ask = append(d.ask, e.Member)
		p := v.probes[e.Incarnation]
		final = final && p.answered
		if p.presence != Gone {
			fit = append(fit, e)
		} else if !e.Returning && v.now.Sub(p.since) > v.timeout {
			d.refused = append(d.refused, refusal{Incarnation: e.Incarnation, Reason: fmt.Sprintf(
				"rank %q cannot reach rank %q at %q, which %s: set RANKMESH_ADVERTISE to an address that the other ranks can reach",
				v.self.Name, e.Name, e.Addr, v.occupant(e))})
		}
	}
	return fit, final
}

// occupant says what is at an entry's address, since the entry's owner is not.
func (v view) occupant(e entry) string {
	var others []string
	for name, other := range v.entries {
		if other.Addr == e.Addr && name != e.Name {
			others = append(others, name)
		}
	}
	if len(others) == 0 {
		return "refuses connections or leads to another process"
	}
	return "is also the address of rank " + listNames(others)
}

func mismatch(e entry, want terms, whose string) refusal {
	reason := fmt.Sprintf("rank %q has the settings %q but %s has %q: give all ranks the same", e.Name, e.Agreement, whose, want.Agreement)
	if e.Agreement == want.Agreement {
		reason = fmt.Sprintf("rank %q has size %d (minimum %d) but %s has size %d (minimum %d): give all ranks the same RANKMESH_SIZE and RANKMESH_MIN_SIZE",
			e.Name, e.Size, e.MinSize, whose, want.Size, want.MinSize)
	}
	return refusal{Incarnation: e.Incarnation, Mismatch: true, Reason: reason}
}

func (v view) startRun(d *decision) {
	want := v.entries[v.self.Name].terms
	fit, final := v.newcomers(d, false, true)
	if len(fit) < want.Size || !final {
		d.status = fmt.Sprintf("waiting for ranks: %d of %d are present: %s", len(fit), want.Size, listNames(names(fit)))
		return
	}
	d.next = &record{epochID: epochID{Number: 1}, terms: want}
	if v.record != nil {
		d.next.Origin = v.record.Origin
	}
	for _, e := range fit[:want.Size] {
		d.next.Members = append(d.next.Members, recordedMember{Member: e.Member, Since: 1})
	}
}

func (v view) continueRun(d *decision, c census) {
	old := v.record
	fit, final := v.newcomers(d, true, c.alive)
	if len(c.reported)+len(fit) > 0 {
		d.ending = old.epochID
		d.idleOnly = len(c.reported) == 0 && !slices.ContainsFunc(fit, func(e entry) bool { return !e.Idle })
	}
	var idle []string
	if slices.ContainsFunc(c.reported, func(e entry) bool { return !e.Report.Idle && !e.Idle }) {
		leaveOut := func(e entry) bool {
			if e.Idle {
				idle = append(idle, e.Name)
			}
			return e.Idle
		}
		c.reported, fit = slices.DeleteFunc(c.reported, leaveOut), slices.DeleteFunc(fit, leaveOut)
	}
	present := slices.Concat(c.reported, fit)
	least := 1
	for _, e := range present {
		least = max(least, e.MinSize)
	}
	switch {
	case len(c.awaited) > 0:
		d.status = fmt.Sprintf("waiting for members of epoch %d to reform or go: %s; %d are present: %s",
			old.Number, listNames(c.awaited), len(present), listNames(names(present)))
		return
	case len(present) < least || !final:
		d.status = fmt.Sprintf("waiting for ranks: %d of at least %d are present: %s", len(present), least, listNames(names(present)))
		if len(idle) > 0 {
			d.status += "; these have no driver: " + listNames(idle)
		}
		return
	}
	next := &record{epochID: epochID{old.Run, old.Number + 1}, terms: old.terms, Origin: old.Origin, Secret: old.Secret, Idle: idle}
	// The terms follow the newest member, so that a rolling change takes hold.
	if len(fit) > 0 {
		next.terms = fit[len(fit)-1].terms
	}
	var kept []entry
	kept, next.Evicted, next.LinkFailures = evict(old, c.reported, len(present)-least)
	next.Applied = committed(kept, old.Applied)
	since := map[uint64]int64{}
	for _, s := range old.Members {
		since[s.Incarnation] = s.Since
	}
	for _, e := range kept {
		next.Members = append(next.Members, recordedMember{Member: e.Member, Since: since[e.Incarnation], HasState: e.Report.HasState})
	}
	// Whatever state a newcomer brings may be stale, so it counts for nothing.
	for _, e := range fit {
		next.Members = append(next.Members, recordedMember{Member: e.Member, Since: next.Number})
	}
	slices.SortFunc(next.Members, func(a, b recordedMember) int { return compareNames(a.Name, b.Name) })
	d.next = next
}

// committed returns the last step that every holder of state holds or has
// applied. A rank applies a step only when all hold it, so this includes any
// step that a lost rank applied.
func committed(members []entry, otherwise int64) int64 {
	least := int64(math.MaxInt64)
	for _, e := range members {
		if p := e.Report.Progress; p.HasState && p.Held {
			least = min(least, p.Applied+1)
		} else if p.HasState {
			least = min(least, p.Applied)
		}
	}
	if least == math.MaxInt64 {
		return otherwise
	}
	return least
}

func byName(a, b entry) int {
	return cmp.Or(compareNames(a.Name, b.Name), cmp.Compare(a.Incarnation, b.Incarnation))
}

func names(entries []entry) []string {
	list := make([]string, len(entries))
	for i, e := range entries {
		list[i] = e.Name
	}
	return list
}
