package elastic

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/internal/commit"
	"github.com/rankmesh/rankmesh/internal/fault"
)

// A part of the state streams from one rank to another as tagged messages: full
// pieces, each of which is acknowledged, and then the last piece with a checksum
// of all, or else the text of Save's error.
const (
	tagPiece = iota
	tagLast
	tagFailed
	tagAck

	pieceBytes = 1 << 20
	sumBytes   = 8
	// window is how many pieces may be unacknowledged, which bounds the memory
	// of a receiver whose Load is slow.
	window = 8
)

// Send streams a part as Save writes it.
func (w *world) Send(ctx context.Context, part, to int) (err error) {
	defer w.recordCopy(time.Now(), &err)
	s := &sender{ctx: ctx, comm: w.streams, to: to, sum: xxhash.New()}
	saveErr := w.save(part, s)
	if saveErr != nil {
		text := saveErr.Error()
		s.send([]byte(text[:min(len(text), 1024)]), tagFailed)
	} else {
		_, _ = s.sum.Write(s.pending) // a hash takes every write
		s.send(binary.LittleEndian.AppendUint64(s.pending, s.sum.Sum64()), tagLast)
	}
	// A failure of the epoch comes first, since Save may have reworded it.
	if s.awaitAcks(0); s.err != nil {
		return s.err
	}
	return saveErr
}

type sender struct {
	ctx     context.Context
	comm    *client.Comm
	to      int
	sum     *xxhash.Digest
	pending []byte // less than a piece
	unacked int
	err     error // the first failure of a call; later ones are skipped
}

func (s *sender) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0 && s.err == nil; {
		n := min(len(rest), pieceBytes-len(s.pending))
		piece := rest[:n]
		if rest = rest[n:]; n < pieceBytes {
			if s.pending = append(s.pending, piece...); len(s.pending) < pieceBytes {
				break
			}
			piece, s.pending = s.pending, s.pending[:0]
		}
		_, _ = s.sum.Write(piece)
		s.awaitAcks(window - 1)
		s.send(piece, tagPiece)
		s.unacked++
	}
	if s.err != nil {
		return 0, s.err
	}
	return len(p), nil
}

func (s *sender) send(data []byte, tag int) {
	if s.err == nil {
		s.err = client.Send(s.ctx, s.comm, data, s.to, tag)
	}
}

func (s *sender) awaitAcks(allowed int) {
	for ; s.unacked > allowed && s.err == nil; s.unacked-- {
		_, s.err = client.Recv(s.ctx, s.comm, []byte(nil), s.to, tagAck)
	}
}

// Receive passes a part to Load as it arrives. A part of one piece is checked
// before Load begins.
func (w *world) Receive(ctx context.Context, part, from int) (err error) {
	defer w.recordCopy(time.Now(), &err)
	r := &receiver{ctx: ctx, comm: w.streams, from: from, sum: xxhash.New(), buffer: make([]byte, pieceBytes+sumBytes)}
	if r.next(); r.failed() {
		return r.err
	}
	loadErr := w.load(part, r)
	for r.err == nil {
		r.next() // the sender must reach its end, so that the epoch stays intact
	}
	if r.failed() {
		return fmt.Errorf("%w, and %w", r.err, commit.ErrTorn)
	}
	if loadErr != nil {
		return fmt.Errorf("rankmesh: the copy from rank %d: %w", from, loadErr)
	}
	return nil
}

type receiver struct {
	ctx            context.Context
	comm           *client.Comm
	from           int
	sum            *xxhash.Digest
	buffer, unread []byte
	err            error // io.EOF once the checksum has been found right
}

func (r *receiver) failed() bool { return r.err != nil && r.err != io.EOF } //nolint:errorlint // an error that wraps it is a failure

func (r *receiver) Read(p []byte) (int, error) {
	for len(r.unread) == 0 {
		if r.err != nil {
			return 0, r.err
		}
		r.next()
	}
	n := copy(p, r.unread)
	r.unread = r.unread[n:]
	return n, nil
}

func (r *receiver) next() {
	r.unread = nil
	m, err := client.Recv(r.ctx, r.comm, r.buffer, r.from, client.AnyTag)
	data := r.buffer[:m.Count]
	switch {
	case err != nil:
		r.err = err
	case m.Tag == tagPiece:
		r.unread, r.err = data, client.Send(r.ctx, r.comm, []byte(nil), r.from, tagAck)
		_, _ = r.sum.Write(data)
	case m.Tag == tagFailed:
		r.err = fmt.Errorf("rank %d failed in %w: %q", r.from, commit.ErrSaving, data)
	default:
		end := max(0, len(data)-sumBytes)
		if _, _ = r.sum.Write(data[:end]); len(data) < sumBytes || r.sum.Sum64() != binary.LittleEndian.Uint64(data[end:]) {
			r.err = fault.New(fault.ErrAborted, "the state from rank %d does not match its checksum", r.from)
			return
		}
		r.unread, r.err = data[:end], io.EOF
	}
}
