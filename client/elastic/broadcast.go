package elastic

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"hash"
	"io"
	"net"
	"time"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/internal/commit"
	"github.com/rankmesh/rankmesh/internal/fault"
)

// Broadcast is the copy of the first protocol, whose calls cannot change. It sends
// the donor's state in pieces as Save writes it. A receiver keeps them until the
// hash is checked.
func (w *world) Broadcast(ctx context.Context, donor int, receive bool) (err error) {
	defer w.recordCopy(time.Now(), &err)
	w.watchdog.timed.Store(false)
	t := &transfer{ctx: ctx, comm: w.comm, donor: donor, sum: sha256.New()}
	if w.Rank() == donor {
		return t.send(w.parts.state)
	}
	pieces, err := t.receive(receive)
	if err != nil || !receive {
		return err
	}
	if err := w.load(commit.Common, &pieces); err != nil {
		return fmt.Errorf("rankmesh: the copy from rank %d: %w", donor, err)
	}
	return nil
}

// A transfer is pieces that each follow their length, a length of 0, and a hash.
type transfer struct {
	ctx   context.Context
	comm  *client.Comm
	donor int
	sum   hash.Hash
	err   error // the first failure of a broadcast; later ones are skipped
}

func broadcast[T any](t *transfer, data []T) {
	if t.err == nil {
		t.err = client.Bcast(t.ctx, t.comm, data, t.donor, client.WithLabel("elastic state"))
	}
}

func (t *transfer) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0 && t.err == nil; {
		piece := rest[:min(len(rest), pieceBytes)]
		rest = rest[len(piece):]
		t.sum.Write(piece)
		broadcast(t, []uint32{uint32(len(piece))})
		broadcast(t, piece)
	}
	if t.err != nil {
		return 0, t.err
	}
	return len(p), nil
}

func (t *transfer) send(s State) error {
	b := bufio.NewWriterSize(t, pieceBytes)
	// A broadcast's failure comes first, since Save may have reworded it.
	if err := s.Save(struct{ io.Writer }{b}); err != nil && t.err == nil {
		// An abort is worth another attempt, so the holders outlast the newcomer.
		return fault.New(fault.ErrAborted, "saving the state for a newcomer: %v", err)
	}
	_ = b.Flush() // its only error is t.err
	broadcast(t, []uint32{0})
	broadcast(t, t.sum.Sum(nil))
	return t.err
}

// receive returns the checked pieces, or drops them unless keep is set.
func (t *transfer) receive(keep bool) (pieces net.Buffers, err error) {
	var piece []byte
	for length := []uint32{0}; ; {
		if broadcast(t, length); t.err != nil || length[0] == 0 {
			break
		}
		n := int(min(length[0], pieceBytes)) // more is a mismatch, which Bcast reports
		if keep || cap(piece) < n {
			piece = make([]byte, n)
		}
		if broadcast(t, piece[:n]); keep {
			t.sum.Write(piece)
			pieces = append(pieces, piece)
		}
	}
	sent := make([]byte, sha256.Size)
	if broadcast(t, sent); t.err == nil && keep && !bytes.Equal(sent, t.sum.Sum(nil)) {
		return nil, fault.New(fault.ErrAborted, "the state from rank %d does not match its hash", t.donor)
	}
	return pieces, t.err
}
