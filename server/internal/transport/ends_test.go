//go:build linux

package transport_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rankmesh/rankmesh/internal/testing/leaks"
	"github.com/rankmesh/rankmesh/server/internal/chunk"
	"github.com/rankmesh/rankmesh/server/internal/transport"
)

func TestMain(m *testing.M) { leaks.Main(m) }

// patience bounds a wait that should end at once.
const patience = 30 * time.Second

var errDeserted = errors.New("the peer has ended the stream")

// An end is a channel with one stream, and its owner.
type end struct {
	*transport.Stream
	faults
	host    transport.Host
	channel *transport.Channel
	ctx     context.Context
	cancel  context.CancelFunc
	widen   func(paths int)

	conns  []*faulty
	open   atomic.Int32 // of those, the ones that are attached and not closed
	ended  atomic.Bool
	broken atomic.Pointer[error]
}

func (e *end) Err(ctx context.Context) error {
	if err := e.broken.Load(); err != nil {
		return *err
	}
	return ctx.Err()
}

func (e *end) Deserted(int) error { return errors.Join(errDeserted, e.Err(e.ctx)) }
func (e *end) Ended(int)          { e.ended.Store(true) }
func (e *end) Widen(_, paths int) { e.widen(paths) }

func (e *end) Broken(_ int, err error) {
	e.broken.CompareAndSwap(nil, &err)
	e.channel.Wake()
}

func newEnd(t *testing.T) *end {
	e := &end{faults: faults{point: func() {}, alter: func(*transport.Outgoing) {}}, widen: func(int) {}}
	e.ctx, e.cancel = context.WithTimeout(context.Background(), patience)
	e.channel = e.host.NewChannel(e)
	e.Stream = e.channel.NewStream(1, new(transport.Traffic))
	t.Cleanup(func() {
		e.cancel()
		e.channel.Drop()
		eventually(t, "Drop closes every path", func() bool { return e.open.Load() == 0 })
		e.host.Poller.Close()
	})
	return e
}

func (e *end) attach(number int, conn transport.Conn) {
	e.open.Add(1)
	e.Attach(number, conn, func() { e.open.Add(-1) })
}

// locked runs f as a call would.
func (e *end) locked(f func() error) error {
	e.channel.Lock()
	defer e.channel.Unlock()
	return f()
}

func (e *end) set(f func()) { _ = e.locked(func() error { f(); return nil }) }

// connect returns a stream's two ends. The one that dialled is first, unless they are swapped.
func (k kind) connect(t *testing.T, swapped bool) (a, b *end) {
	ends := [2]*end{newEnd(t), newEnd(t)}
	for _, open := range k.paths {
		for i, conn := range open(t, &ends[0].host, &ends[1].host) {
			ends[i].conns = append(ends[i].conns, &faulty{Conn: conn, faults: &ends[i].faults})
		}
	}
	var mu sync.Mutex
	attached := 0
	widen := func(paths int) {
		mu.Lock()
		defer mu.Unlock()
		for ; attached <= min(paths, len(k.paths)-1); attached++ {
			for _, e := range ends {
				if f := e.conns[attached]; len(k.paths) > 2 && attached > 0 {
					e.attach(attached, measuredFaulty{f})
				} else {
					e.attach(attached, f)
				}
			}
		}
	}
	ends[0].widen, ends[1].widen = widen, widen
	widen(0)
	t.Cleanup(func() { widen(transport.MaxPaths) }) // so that Drop closes them all
	if swapped {
		return ends[1], ends[0]
	}
	return ends[0], ends[1]
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("it never came true that " + what)
		}
	}
}

// noise is the source of all payloads. No byte of it is poison.
var noise = sync.OnceValue(func() []byte {
	b := make([]byte, 2*chunk.MaxPayload)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return bytes.ReplaceAll(b, []byte{poison}, []byte{0})
})

const poison = 0xdd

// A message is a numbered chunk of some length, which a transport may cut.
type message struct{ number, length int }

func numbered(lengths ...int) (messages []message) {
	for i, n := range lengths {
		messages = append(messages, message{i, n})
	}
	return messages
}

func (m message) payload() []byte { return noise()[m.number*131%chunk.MaxPayload:][:m.length] }

func (m message) header() *chunk.Header {
	return &chunk.Header{Seq: uint64(m.number), History: ^uint64(m.number), Total: uint64(m.length), Call: noise()[:m.number*37%300]}
}

// send sends the messages, each in a few pieces, and returns the last ticket. If own
// is set it sends copies, and adds them to it.
func (e *end) send(messages []message, own *[][]byte) (ticket uint64) {
	for _, m := range messages {
		p := m.payload()
		if own != nil {
			p = bytes.Clone(p)
			*own = append(*own, p)
		}
		pieces := [][]byte{p[:len(p)/3], nil, p[len(p)/3:]}
		ticket = e.Send(m.header(), pieces)
		clear(pieces)
	}
	return ticket
}

// expect announces the messages, most with memory of their own, which it returns.
func (e *end) expect(messages []message) (places [][]byte) {
	for _, m := range messages {
		if m.number%3 == 2 {
			e.Expect(m.length, nil)
			continue
		}
		p := make([]byte, m.length)
		e.Expect(len(p)/2, p[:len(p)/2])
		e.Expect(len(p)-len(p)/2, p[len(p)/2:])
		places = append(places, p)
	}
	return places
}

// A wrongError is for anything that is not what was sent.
type wrongError struct{ error }

func (e *end) receive(messages []message) error {
	for _, m := range messages {
		for want, h, first := m.payload(), m.header(), true; first || len(want) > 0; first = false {
			c := e.Peek()
			for ; c == nil; c = e.Peek() {
				if err := e.AwaitChunk(e.ctx); err != nil {
					return err
				}
			}
			got := 0
			for _, p := range c.Pieces {
				if !bytes.HasPrefix(want, p) {
					return wrongError{fmt.Errorf("%+v has a wrong payload %d bytes before its end", m, len(want))}
				}
				want, got = want[len(p):], got+len(p)
			}
			if c.Seq != h.Seq || c.History != h.History || c.Total != h.Total || !bytes.Equal(c.Call, h.Call) || c.Len != got {
				return wrongError{fmt.Errorf("%+v came as %+v with %d bytes", m, c.Header, c.Len)}
			}
			e.Pop()
		}
	}
	return nil
}

// sends and receives return calls.
func (e *end) sends(messages []message) func() error {
	return func() error { return e.locked(func() error { return e.AwaitSent(e.ctx, e.send(messages, nil)) }) }
}

func (e *end) receives(messages []message) func() error {
	return func() error { return e.locked(func() error { return e.receive(messages) }) }
}

// exchanges returns a call that sends the messages and receives the same. If it fails
// it recalls its memory and fills it with poison, which untouched looks for.
func (e *end) exchanges(messages []message) (call func() error, untouched func() bool) {
	var memory [][]byte
	call = func() error {
		return e.locked(func() error {
			memory = e.expect(messages)
			ticket := e.send(messages, &memory)
			err := e.receive(messages)
			if err == nil {
				err = e.AwaitSent(e.ctx, ticket)
			}
			if err != nil {
				e.channel.Recall()
			}
			for _, p := range memory {
				copy(p, poisoned())
			}
			return err
		})
	}
	return call, func() bool {
		for _, p := range memory {
			if !bytes.HasPrefix(poisoned(), p) {
				return false
			}
		}
		return true
	}
}

var poisoned = sync.OnceValue(func() []byte { return bytes.Repeat([]byte{poison}, chunk.MaxPayload) })
