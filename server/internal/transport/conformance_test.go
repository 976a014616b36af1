//go:build linux

package transport_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rankmesh/rankmesh/internal/rawsock"
	"github.com/rankmesh/rankmesh/internal/testing/leaks"
	"github.com/rankmesh/rankmesh/server/internal/chunk"
	"github.com/rankmesh/rankmesh/server/internal/transport"
)

// onEachKind runs a test on every transport, and checks that it leaves nothing open.
func onEachKind(t *testing.T, test func(*testing.T, kind)) {
	for _, k := range kinds {
		before := leaks.Held()
		t.Run(k.name, func(t *testing.T) { test(t, k) })
		if left := leaks.Await(before); len(left) > 0 {
			t.Errorf("%s left open: %q", k.name, left)
		}
	}
}

// inEachDirection also has the acceptor take the first part.
func inEachDirection(t *testing.T, test func(t *testing.T, a, b *end)) {
	onEachKind(t, func(t *testing.T, k kind) {
		for _, swapped := range []bool{false, true} {
			a, b := k.connect(t, swapped)
			test(t, a, b)
		}
	})
}

func repeated(count, length int) []message { return numbered(slices.Repeat([]int{length}, count)...) }

// assorted has lengths on both sides of each threshold, and enough for striping to begin.
func assorted() []message {
	return numbered(slices.Repeat([]int{0, 1, 200_001, 2047, 2048, 0, 4096, 131_072, 16_385, 8193, 140_000}, 6)...)
}

// warm takes a stream to its last path.
func warm(t *testing.T, a, b *end) {
	for i := 0; len(a.conns) > 1 && i < 10; i++ {
		both(t, a.sends(repeated(1, 150_000)), b.receives(repeated(1, 150_000)))
	}
}

func TestChunksComeWholeAndInOrder(t *testing.T) {
	onEachKind(t, func(t *testing.T, k kind) {
		a, b := k.connect(t, false)
		for round := range uint64(3) {
			messages := append(assorted(), message{99, chunk.MaxPayload})
			first, _ := a.exchanges(messages)
			second, _ := b.exchanges(messages)
			both(t, first, second)
			a.set(func() { a.delays = rand.New(rand.NewPCG(round, 0)) })
			b.set(func() { b.delays = rand.New(rand.NewPCG(round, 1)) })
		}
		a.set(func() {
			for number, f := range a.conns {
				if f.chunks == 0 {
					t.Errorf("path %d was never used", number)
				}
			}
		})
	})
}

func TestTwoSidesThatSendFirstDoNotBlockEachOther(t *testing.T) {
	onEachKind(t, func(t *testing.T, k kind) {
		a, b := k.connect(t, false)
		for _, messages := range [][]message{repeated(transport.Window/3>>16, 1<<16), repeated(2000, 8)} {
			both(t, a.sends(messages), b.sends(messages))
			both(t, a.receives(messages), b.receives(messages))
		}
	})
}

func TestASenderWaitsForAReceiverThatIsNotReceiving(t *testing.T) {
	onEachKind(t, func(t *testing.T, k kind) {
		a, b := k.connect(t, false)
		warm(t, a, b)
		// gRPC has a window of its own behind ours, and each lane has one.
		messages := repeated(4*transport.Window>>18, 1<<18)
		var last uint64
		check(t, a.locked(func() error {
			last = a.send(messages, nil)
			return a.AwaitSent(a.ctx, last-uint64(len(messages))+transport.Window/3>>18)
		}))
		for before := uint64(0); before != a.channel.Progress(); time.Sleep(30 * time.Millisecond) {
			before = a.channel.Progress()
		}
		a.set(func() {
			if a.Sent(last) {
				t.Errorf("%d MiB have left, and nobody has received them", len(messages)/4)
			}
		})
		check(t, b.receives(messages)()) // no call of a's is needed for the rest
		check(t, a.locked(func() error { return a.AwaitSent(a.ctx, last) }))
	})
}

func TestAWaitForAStalledPeerEndsWithItsContextAndLosesNothing(t *testing.T) {
	onEachKind(t, func(t *testing.T, k kind) {
		a, b := k.connect(t, false)
		messages := repeated(9, chunk.MaxPayload)
		b.channel.Lock() // it does no I/O at all
		var last uint64
		err := a.locked(func() (err error) {
			last = a.send(messages, nil)
			// On a busy machine a short context may end before the wait begins.
			for limit := 20 * time.Millisecond; a.Waited() == 0 && limit < 5*time.Second; limit *= 2 {
				ctx, cancel := context.WithTimeout(a.ctx, limit)
				err = a.AwaitChunk(ctx)
				cancel()
			}
			return err
		})
		if b.channel.Unlock(); !errors.Is(err, context.DeadlineExceeded) || a.Waited() == 0 {
			t.Fatalf("after %v, got %v", a.Waited(), err)
		}
		both(t, b.receives(messages), func() error { return a.locked(func() error { return a.AwaitSent(a.ctx, last) }) })
	})
}

// atEachPoint strikes one end at each of its first steps in an exchange, and then
// at ever fewer, until the exchange gets through before that.
func atEachPoint(t *testing.T, strike func(*end), judge func(t *testing.T, a, b *end, aErr, bErr error)) {
	onEachKind(t, func(t *testing.T, k kind) {
		messages := numbered(10, 0, 300_000, 5000, 140_000, 1)
		for point, struck := 1, true; struck && !t.Failed(); point += 1 + point/6 {
			t.Run(fmt.Sprint(point), func(t *testing.T) {
				a, b := k.connect(t, point%2 == 0)
				if len(k.paths) > 2 {
					warm(t, a, b)
				}
				points := 0
				a.set(func() {
					a.point = func() {
						if points++; points == point {
							strike(a)
						}
					}
				})
				first, aUntouched := a.exchanges(messages)
				second, bUntouched := b.exchanges(messages)
				aErr, bErr := together(func() error {
					err := first()
					if a.set(func() { struck, a.point = points >= point, func() {} }); err != nil {
						time.Sleep(time.Millisecond) // for any I/O that should have stopped
						a.channel.Drop()
					}
					return err
				}, second)
				if errors.As(errors.Join(aErr, bErr), new(wrongError)) || errors.Is(errors.Join(aErr, bErr), context.DeadlineExceeded) {
					t.Fatal(aErr, bErr)
				}
				if judge(t, a, b, aErr, bErr); !aUntouched() || !bUntouched() {
					t.Error("memory was written after its call had returned")
				}
			})
		}
	})
}

func TestACallThatGivesUpAtAnyPointGetsItsMemoryBack(t *testing.T) {
	atEachPoint(t, func(e *end) { e.cancel() }, func(t *testing.T, _, _ *end, aErr, bErr error) {
		if aErr == nil {
			check(t, bErr)
		} else if !errors.Is(aErr, context.Canceled) {
			t.Error(aErr)
		}
	})
}

func TestAPeerThatDiesAtAnyPointBreaksThePath(t *testing.T) {
	atEachPoint(t, func(e *end) { e.killed = true }, func(t *testing.T, _, b *end, _, bErr error) {
		// A sender may find only that it is refused: the cause comes by reading.
		if bErr != nil && b.broken.Load() == nil && (b.ended.Load() || !errors.Is(bErr, errDeserted)) {
			t.Errorf("a death looked like an orderly end: %v", bErr)
		}
	})
}

func TestADeathIsSeenBetweenCalls(t *testing.T) {
	inEachDirection(t, func(t *testing.T, a, b *end) {
		both(t, a.sends(repeated(9, 10)), b.receives(repeated(9, 10)))
		a.channel.Drop()
		eventually(t, "the path is broken", func() bool { return b.broken.Load() != nil })
	})
}

func TestWhatWasSentBeforeCloseArrivesAndThenAllPathsClose(t *testing.T) {
	inEachDirection(t, func(t *testing.T, a, b *end) {
		warm(t, a, b)
		check(t, b.sends(repeated(3, 50_000))()) // nobody will receive these
		messages := assorted()[:22]
		a.set(func() { a.send(messages, nil) })
		a.channel.Close()
		eventually(t, "all has been taken in", b.ended.Load)
		eventually(t, "all paths are closed", func() bool { return a.open.Load()+b.open.Load() == 0 })
		check(t, b.receives(messages)(), a.Err(a.ctx), b.Err(b.ctx))
		for _, call := range []func() error{b.receives(repeated(1, 1)), b.sends(repeated(1, 1))} {
			if err := call(); !errors.Is(err, errDeserted) {
				t.Errorf("after the end, got %v", err)
			}
		}
	})
}

func TestBothSidesMayCloseAtOnce(t *testing.T) {
	onEachKind(t, func(t *testing.T, k kind) {
		a, b := k.connect(t, false)
		for _, e := range []*end{a, b} {
			e.set(func() { e.send(assorted(), nil) })
			e.channel.Close()
		}
		eventually(t, "all paths are closed", func() bool { return a.ended.Load() && b.ended.Load() && a.open.Load()+b.open.Load() == 0 })
		check(t, a.Err(a.ctx), b.Err(b.ctx))
	})
}

func TestAChunkThatNamesNoPathIsAnError(t *testing.T) {
	for _, k := range kinds[:3] { // shared memory has no such field
		a, b := k.connect(t, false)
		a.set(func() { a.alter = func(out *transport.Outgoing) { out.NextPath = transport.MaxPaths + 1 } })
		_, err := together(a.sends(repeated(1, 1)), b.receives(repeated(2, 1)))
		if err == nil || !strings.Contains(err.Error(), "names path 9") {
			t.Errorf("%s: got %v", k.name, err)
		}
	}
}

func TestBuffersAreUsedAgain(t *testing.T) {
	if rawsock.RaceDetector {
		t.Skip("sync.Pool drops buffers on purpose")
	}
	onEachKind(t, func(t *testing.T, k kind) {
		a, b := k.connect(t, false)
		const rounds, length = 60, 200_000
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		for range rounds {
			both(t, a.sends(repeated(1, length)), b.receives(repeated(1, length)))
		}
		if runtime.ReadMemStats(&after); after.TotalAlloc-before.TotalAlloc > rounds*length/2 {
			t.Errorf("%d bytes were allocated to move %d", after.TotalAlloc-before.TotalAlloc, rounds*length)
		}
	})
}

func TestALaneReceivesInPlace(t *testing.T) {
	for _, k := range kinds[1:3] {
		a, b := k.connect(t, false)
		var places [][]byte
		b.set(func() { places = b.expect(repeated(2, 100_000)) })
		both(t, a.sends(repeated(2, 100_000)), b.receives(repeated(2, 100_000)))
		for i, m := range repeated(2, 100_000) {
			if !slices.Equal(places[i], m.payload()) {
				t.Errorf("%s: message %d went elsewhere", k.name, i)
			}
		}
	}
}
