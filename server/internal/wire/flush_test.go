package wire

import (
	"bytes"
	"io"
	"slices"
	"testing"

	"github.com/rankmesh/rankmesh/server/internal/chunk"
)

func TestAtMostOneWindowUpdateWaitsAndNoneSplitsAChunk(t *testing.T) {
	conn, far := tcpPair(t)
	update := func(n byte) []byte { return []byte{0, 0, 4, typeWindowUpdate, 0, 0, 0, 0, 1, 0, 0, 0, n} }
	header := func(n int) []byte { return new(dataHeader(1, n))[:] }
	// step writes pieces as gRPC would, and checks what that sends.
	var sent uint64
	step := func(want []byte, pieces ...[]byte) {
		t.Helper()
		for _, p := range pieces {
			_, err := conn.Write(p)
			must(t, err)
		}
		now, _ := conn.Traffic()
		got := make([]byte, now-sent)
		_, err := io.ReadFull(far, got)
		if must(t, err); !bytes.Equal(got, want) {
			t.Fatalf("sent %v, want %v", got, want)
		}
		sent = now
	}

	step(update(1), update(1)) // grpcurl and drivers have no heartbeats to fall back on
	greeting := conn.Greeting(new(chunk.Header), new(Inlet)).head
	step(slices.Concat(header(len(greeting)), greeting), header(len(greeting)), greeting)
	step(nil, update(2))
	step(slices.Concat(update(2), update(3)), update(3))

	payload := make([]byte, copyBelow)
	loan := NewLoan(new(chunk.Header), [][]byte{payload}, new(Receipts))
	conn.Expect(loan)
	step(nil, update(4), header(len(loan.head)), loan.head)
	step(update(5), update(5))
	step(slices.Concat(update(4), header(len(loan.head)), loan.head, header(len(payload)), payload), header(len(payload)), payload)
}
