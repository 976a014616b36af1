// Package calllog records a communicator's calls, so that two ranks can find
// where theirs differ.
package calllog

import (
	"bytes"
	"sync"
	"time"

	"github.com/cespare/xxhash/v2"

	pb "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
	"github.com/rankmesh/rankmesh/server/internal/chunk"
)

const (
	capacity   = 64 // calls in a Log
	summarized = 8  // calls in a Summary

	// historyMultiplier is odd, so multiplying by it never maps two running hashes to one.
	historyMultiplier = 0x9e3779b97f4a7c15
)

// A Log is the record of one rank's calls on one communicator. It is safe
// for concurrent use, and its zero value is empty.
type Log struct {
	mu           sync.Mutex
	begun, ended uint64
	entries      [capacity]entry
	// Calls tend to repeat, so the latest descriptor's encoding is kept.
	latest  Descriptor
	encoded []byte
	hash    uint64
}

type entry struct {
	call    []byte
	history uint64
	start   time.Time
	elapsed time.Duration
	err     error
}

// Begin records the next call, and returns the header for its chunks.
func (l *Log) Begin(d *Descriptor, now time.Time) chunk.Header {
	l.mu.Lock()
	if l.begun == 0 || *d != l.latest {
		l.latest, l.encoded = *d, d.Append(l.encoded[:0])
		l.hash = xxhash.Sum64(l.encoded)
	}
	before := l.entries[l.begun%capacity].history
	l.begun++
	e := &l.entries[l.begun%capacity]
	e.call, e.start, e.elapsed, e.err = append(e.call[:0], l.encoded...), now, 0, nil
	e.history = before*historyMultiplier + l.hash
	header := chunk.Header{Seq: l.begun, History: e.history, Call: e.call}
	l.mu.Unlock()
	return header
}

// End records how the latest call went.
func (l *Log) End(elapsed time.Duration, err error) {
	l.mu.Lock()
	e := &l.entries[l.begun%capacity]
	l.ended, e.elapsed, e.err = l.begun, elapsed, err
	l.mu.Unlock()
}

// Counts returns how many calls have begun and how many have ended.
func (l *Log) Counts() (begun, ended uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.begun, l.ended
}

// Summary returns the count, the running hash and the latest calls, for a peer to compare.
func (l *Log) Summary(communicator uint64) *pb.CallLog {
	l.mu.Lock()
	defer l.mu.Unlock()
	log := &pb.CallLog{Communicator: communicator, Calls: l.begun, History: l.entries[l.begun%capacity].history}
	for seq := l.begun - min(l.begun, summarized) + 1; seq <= l.begun; seq++ {
		log.Recent = append(log.Recent, bytes.Clone(l.entries[seq%capacity].call))
	}
	return log
}

// A Difference is the first known call in which two ranks differ.
type Difference struct {
	Seq uint64
	// Earlier means that only the running hash differs at Seq: the call at
	// fault came before those that could be compared.
	Earlier      bool
	Ours, Theirs Descriptor
}

// Compare returns the first difference between a peer's summary and this log,
// or nil. Only calls that both sides have begun and still hold are compared.
func (l *Log) Compare(theirs *pb.CallLog) *Difference {
	l.mu.Lock()
	defer l.mu.Unlock()
	recent := theirs.GetRecent()
	for i, call := range recent {
		seq := theirs.GetCalls() - uint64(len(recent)-1-i)
		if ours := l.entries[seq%capacity].call; l.holds(seq) && !bytes.Equal(ours, call) {
			return &Difference{Seq: seq, Ours: Decode(ours), Theirs: Decode(call)}
		}
	}
	if seq := theirs.GetCalls(); l.holds(seq) && l.entries[seq%capacity].history != theirs.GetHistory() {
		return &Difference{Seq: seq, Earlier: true}
	}
	return nil
}

func (l *Log) holds(seq uint64) bool {
	return seq >= 1 && seq <= l.begun && l.begun-seq < capacity
}

// A Call is one call as the log holds it.
type Call struct {
	Descriptor
	Seq     uint64
	Start   time.Time
	Elapsed time.Duration
	Running bool
	Err     error
}

// Recent returns the latest calls, n at most, oldest first.
func (l *Log) Recent(n int) []Call {
	l.mu.Lock()
	defer l.mu.Unlock()
	var calls []Call
	for seq := l.begun - min(l.begun, uint64(n), capacity) + 1; seq <= l.begun; seq++ {
		e := &l.entries[seq%capacity]
		calls = append(calls, Call{Decode(e.call), seq, e.start, e.elapsed, seq > l.ended, e.err})
	}
	return calls
}
