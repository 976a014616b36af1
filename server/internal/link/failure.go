package link

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"

	pb "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
	"github.com/rankmesh/rankmesh/internal/fault"
	"github.com/rankmesh/rankmesh/server/internal/calllog"
)

const maxDetail = 4096

// Failed is closed once the epoch has failed, or is over for this rank.
func (m *Mesh) Failed() <-chan struct{} { return m.failed }

// Err returns why the epoch is over, or nil.
func (m *Mesh) Err() error {
	if e := m.failure.Load(); e != nil {
		return e
	}
	return nil
}

// Fail ends the epoch for everyone, blaming a rank of the world or -1. It
// returns the epoch's first failure, which may be another.
func (m *Mesh) Fail(class error, rank int, format string, args ...any) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.fail(class, rank, format, args...)
	return m.Err()
}

// fail is Fail with mu held.
func (m *Mesh) fail(class error, rank int, format string, args ...any) {
	cause := pb.Abort_CAUSE_ABORTED
	switch {
	case errors.Is(class, fault.ErrPeerLost):
		cause = pb.Abort_CAUSE_PEER_LOST
	case errors.Is(class, fault.ErrMismatch):
		cause = pb.Abort_CAUSE_MISMATCH
	}
	m.adopt(&pb.Abort{Cause: cause, Rank: int32(rank), Detail: fmt.Sprintf(format, args...)})
}

// adopt makes an abort the epoch's failure if it has none. mu is held.
func (m *Mesh) adopt(a *pb.Abort) {
	class := fault.ErrAborted
	switch a.GetCause() {
	case pb.Abort_CAUSE_PEER_LOST:
		class = fault.ErrPeerLost
	case pb.Abort_CAUSE_MISMATCH:
		class = fault.ErrMismatch
	default:
	}
	e := fault.New(class, "%s", plain(a.GetDetail()))
	if m.isRank(a.GetRank()) {
		e.Rank, e.Name = int(a.GetRank()), m.cfg.Members[a.GetRank()].Name
	}
	if !m.setFailure(e) {
		return
	}
	m.abort = &pb.Abort{Cause: a.GetCause(), Rank: int32(e.Rank), Detail: e.Detail}
	m.flood(&pb.Signal{Kind: &pb.Signal_Abort{Abort: m.abort}})
	if m.cfg.OnFailure != nil {
		m.spawn(func() { m.cfg.OnFailure(e) })
	}
}

// setFailure stops all calls, and reports whether e is the first reason to.
// mu is held.
func (m *Mesh) setFailure(e *fault.Error) bool {
	e.Epoch = m.cfg.Epoch
	if !m.failure.CompareAndSwap(nil, e) {
		return false
	}
	close(m.failed)
	for _, c := range m.channels {
		c.Wake()
	}
	m.notify()
	return true
}

// plain makes text from elsewhere fit for one line of a log.
func plain(s string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsGraphic(r) {
			return r
		}
		return ' '
	}, s[:min(len(s), maxDetail)])
}

// lose ends the epoch because a peer cannot be reached. mu is held.
func (m *Mesh) lose(p *peer, format string, args ...any) {
	p.suspect = true
	m.fail(fault.ErrPeerLost, p.rank, "%s at %s %s, as seen by rank %d",
		m.Who(p.rank), plain(m.cfg.Members[p.rank].Addr), fmt.Sprintf(format, args...), m.cfg.Rank)
	m.notify()
}

// Unreachable returns the ranks that this one has itself found lost.
func (m *Mesh) Unreachable() []int {
	m.mu.Lock()
	defer m.mu.Unlock()
	var ranks []int
	for rank, p := range m.peers {
		if p.suspect {
			ranks = append(ranks, rank)
		}
	}
	slices.Sort(ranks)
	return ranks
}

// differ ends the epoch because a peer made another call. mu is held.
func (m *Mesh) differ(rank int, d *calllog.Difference) {
	me, other := m.Who(m.cfg.Rank), m.Who(rank)
	if d.Earlier {
		m.fail(fault.ErrMismatch, rank, "%s and %s made different calls before call #%d", me, other, d.Seq)
		return
	}
	ours, theirs := calllog.Contrast(d.Ours, d.Theirs)
	m.fail(fault.ErrMismatch, rank, "in call #%d, %s has %s but %s has %s", d.Seq, me, ours, other, theirs)
}
