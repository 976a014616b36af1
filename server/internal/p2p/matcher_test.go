package p2p

import (
	"bytes"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/rankmesh/rankmesh/internal/fault"
	"github.com/rankmesh/rankmesh/server/internal/chunk"
)

func randomBytes(seed uint64, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(b) // it never fails
	return b
}

// A model matches as MPI defines it, by searching two lists.
type model struct {
	unexpected []*sent
	posted     []*asked
}

type sent struct {
	pattern
	data []byte
}

type asked struct {
	pattern
	call *call
	gets *sent
}

func (a *asked) fits(s *sent) bool {
	return (a.source == Any || a.source == s.source) && (a.tag == Any || a.tag == s.tag)
}

func (m *model) arrive(s *sent) {
	if i := slices.IndexFunc(m.posted, func(a *asked) bool { return a.gets == nil && a.fits(s) }); i >= 0 {
		m.posted[i].gets = s
	} else {
		m.unexpected = append(m.unexpected, s)
	}
}

func (m *model) post(a *asked) {
	if i := slices.IndexFunc(m.unexpected, a.fits); i >= 0 {
		a.gets = m.unexpected[i]
		m.unexpected = slices.Delete(m.unexpected, i, i+1)
	}
	m.posted = append(m.posted, a)
}

// Chunks of three sources arrive between receives of every kind, so a receive
// finds its message absent, in part or whole.
func TestMatchingFollowsTheModel(t *testing.T) {
	const most = 70
	for seed := range uint64(200) {
		random, r, m := rand.New(rand.NewPCG(seed, 0)), newRig(t, 16), new(model)
		for n := range uint64(200) {
			source, tag := random.IntN(3), random.IntN(3)
			s := &sent{pattern{source, tag}, randomBytes(n, random.IntN(2)*random.IntN(most))}
			switch {
			case random.IntN(3) == 0:
				k := patterns(source, tag)[random.IntN(4)]
				m.post(&asked{pattern: k, call: r.recv(k.source, k.tag, most)})
			case source == 0:
				m.arrive(s)
				r.wantData(r.post(true, 0, tag, s.data), s.data)
			default:
				if len(r.Port(source).inFlight) == 0 {
					m.arrive(s)
					r.Port(source).write(tag, s.data)
				}
				r.Port(source).deliver(1)
			}
			r.settle()
		}
		for _, s := range r.streams {
			s.deliver(len(s.inFlight))
		}
		for _, a := range m.posted {
			if a.gets == nil {
				r.wantWaiting(a.call)
			} else if r.wantData(a.call, a.gets.data); a.gets.pattern != (pattern{a.call.Peer, a.call.Tag}) {
				t.Fatalf("seed %d: the envelope is %+v, want %+v", seed, a.call.Pending, a.gets.pattern)
			}
		}
		for _, s := range m.unexpected {
			r.wantData(r.recv(Any, Any, most), s.data)
		}
		if r.held != 0 || len(r.unexpected) != 0 {
			t.Fatalf("seed %d: %d bytes and %d queues are left of the unexpected messages", seed, r.held, len(r.unexpected))
		}
	}
}

func allocated() uint64 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.TotalAlloc
}

func TestAnUnexpectedMessageIsStoredOnceAndCopiedInSteps(t *testing.T) {
	r, data := newRig(t, 256<<10), randomBytes(1, 3*stepBytes)
	s := r.Port(1)
	s.write(5, data)
	s.deliver(len(s.inFlight) - 1)
	before := allocated()
	if r.step(); s.popped > stepBytes {
		t.Errorf("one step took %d bytes", s.popped)
	}
	r.settle()
	if n := allocated() - before; len(s.inbox) > 0 || n > uint64(len(data))*11/10 {
		t.Fatalf("taking %d bytes allocated %d, and left %d chunks", len(data), n, len(s.inbox))
	}
	c := r.recv(1, 5, len(data))
	s.deliver(1)
	if r.step(); c.done {
		t.Error("one step copied it all")
	}
	r.wantData(c, data)
}

func TestPastTheSoftLimitOnlyAReceiveDrawsMessagesIn(t *testing.T) {
	for _, source := range []int{1, Any} {
		r, data := newRig(t, 16), randomBytes(1, 64)
		r.held = softLimit - messageCost - 20
		other := r.recv(2, Any, 0)
		r.sendFrom(1, 1, data)
		r.sendFrom(1, 2, []byte("behind"))
		r.sendFrom(1, 3, nil)
		if r.settle(); r.Port(1).popped != 16 {
			t.Fatalf("took %d bytes, where there was room for one chunk", r.Port(1).popped)
		}
		r.wantData(r.recv(source, 2, 10), []byte("behind"))
		r.wantData(r.recv(source, 3, 10), nil) // it is still in the stream
		r.held -= messageCost
		r.wantData(r.recv(source, 1, 64), data)
		if r.wantWaiting(other); len(r.Port(1).inbox) > 0 {
			t.Error("the stream stays blocked although there is room")
		}
	}
}

func TestPastTheHardLimitTheEpochFails(t *testing.T) {
	r := newRig(t, 16)
	r.held = hardLimit - messageCost - 100
	c := r.recv(1, 2, 1)
	r.sendFrom(1, 1, make([]byte, 200))
	r.wantError(c, fault.ErrAborted, "has not asked for")
}

func TestSendsEndAsTheirLastChunksLeave(t *testing.T) {
	r := newRig(t, 16)
	first, second, other := r.post(true, 1, 0, make([]byte, 32)), r.post(true, 1, 0, nil), r.post(true, 2, 0, nil)
	r.Port(1).sent = 1
	if r.wantWaiting(first, second, other); r.awaited != r.Port(1) {
		t.Errorf("it waits for %v", r.awaited)
	}
	r.Port(1).sent, r.Port(2).sent, r.woken = 2, 1, true
	r.wantData(first, make([]byte, 32))
	r.wantData(other, nil)
	r.wantWaiting(second)
	r.Port(1).end()
	r.wantError(second, fault.ErrPeerLost, "rank 1")
	r.wantError(r.recv(2, 0, 0), fault.ErrPeerLost, "rank 1")
}

func TestAMessageThatDoesNotFitFailsTheEpoch(t *testing.T) {
	for words, spoil := range map[string]func(*chunk.Chunk){
		"sent count 9 but rank 0 has room for 8": func(c *chunk.Chunk) { c.Total = 9 },
		`receives type "uint8"`:                  func(c *chunk.Chunk) { c.Call = nil },
		"longer than it announced":               func(c *chunk.Chunk) { c.Total = 7 },
		"out of range":                           func(c *chunk.Chunk) { c.Seq = math.MaxUint64 },
	} {
		for _, early := range []bool{false, true} {
			r := newRig(t, 16)
			r.sendFrom(1, 0, []byte("12345678"))
			if spoil(r.Port(1).inbox[0]); early {
				r.settle()
			}
			c := r.recv(Any, Any, 8)
			if r.wantError(c, fault.ErrMismatch, words); !bytes.Equal(c.Data[:8], make([]byte, 8)) {
				t.Errorf("%s: the buffer has %q", words, c.Data)
			}
		}
	}
}

func TestAReceiveFailsOnceItsSourceCanSendNoMore(t *testing.T) {
	for _, chunks := range []int{0, 1} {
		r := newRig(t, 16)
		c := r.recv(1, 0, 32)
		r.Port(2).end()
		r.Port(1).write(0, make([]byte, 32))
		r.Port(1).deliver(chunks)
		r.wantWaiting(c)
		r.Port(1).end()
		r.wantError(c, fault.ErrPeerLost, "rank 1")
	}
}

func TestAReceiveFromAnySourceFailsOnceNoRankCanSend(t *testing.T) {
	for _, c := range []struct {
		left, goodbye bool // of rank 2
		words         string
	}{{true, true, "all other ranks have left"}, {true, false, "the stream of rank 2"}, {false, false, "the stream of rank 2"}} {
		r := newRig(t, 16)
		r.left, r.goodbye = [3]bool{false, true, c.left}, [3]bool{false, true, c.goodbye}
		r.Port(2).end()
		first, second := r.recv(Any, Any, 4), r.recv(Any, Any, 4)
		r.wantWaiting(first, second) // rank 1's goodbye has come before its stream
		r.sendFrom(1, 0, []byte("last"))
		r.Port(1).end()
		r.wantData(first, []byte("last"))
		r.wantError(second, fault.ErrPeerLost, c.words)
	}
}

func TestCloseEndsUnmatchedReceivesAndWaitsForTheRest(t *testing.T) {
	r, data := newRig(t, 16), randomBytes(1, 32)
	unmatched, send, matched := r.recv(Any, 7, 1), r.post(true, 2, 8, nil), r.recv(1, 9, 32)
	r.Port(1).write(9, data)
	r.Port(1).deliver(1)
	r.settle()
	if ops, total := r.Pending(2); total != 3 || !slices.Equal(ops, []Pending{unmatched.Pending, send.Pending}) {
		t.Errorf("pending are %+v, of %d", ops, total)
	}

	idle := r.Close(fault.ErrClosed)
	r.wantError(unmatched, fault.ErrClosed, "")
	r.wantError(r.recv(1, 0, 0), fault.ErrClosed, "")
	r.Port(1).deliver(1)
	r.wantData(matched, data)
	select {
	case <-idle:
		t.Fatal("it is idle before the send has left")
	default:
	}
	r.Port(2).sent, r.woken = 1, true
	r.wantData(send, nil)
	<-idle
	<-r.Close(fault.ErrClosed)
}

// Each message is for the newest receive, and each receive for the newest message,
// which is the worst order for a search.
func BenchmarkMatchAmong100000(b *testing.B) {
	const n = 100_000
	for b.Loop() {
		r := newRig(nil, 16)
		for tag := range n {
			r.recv(0, tag, 0)
			r.post(true, 0, n+tag, nil)
		}
		for tag := n - 1; tag >= 0; tag-- {
			r.post(true, 0, tag, nil)
			r.recv(0, n+tag, 0)
		}
	}
}

// Without a stream, nothing would tell the receive that its source has gone.
func TestAReceiveOpensTheStreamToItsSource(t *testing.T) {
	r := newRig(t, 16)
	r.wantWaiting(r.recv(1, 0, 32))
	if len(r.streams) != 1 || r.streams[0].peer != 1 {
		t.Errorf("there are %d streams, want one to rank 1", len(r.streams))
	}
}
