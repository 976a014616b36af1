package server

import (
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/encoding/protojson"

	"github.com/rankmesh/rankmesh/internal/fault"
	"github.com/rankmesh/rankmesh/internal/recorder"
)

const (
	// loggedCalls is how many calls a rank logs when its epoch fails.
	loggedCalls = 5
	// recordWait bounds how long a slow disk or log can delay a call's error.
	recordWait = 2 * time.Second
	// maxCause bounds the text that the recorder keeps of a failure.
	maxCause = 1024
)

// beginCall records the start of a collective.
func (c *comm) beginCall(j *job, seq uint64, now time.Time) recorder.Ticket {
	return c.epoch.rank.recorder.Begin(&recorder.Event{
		Kind: recorder.Collective, Name: j.descriptor.Collective, Detail: j.descriptor.Algorithm,
		Epoch: c.epoch.Number, Comm: c.id, Number: int64(seq), Size: int32(len(c.members)),
		Bytes: int64(max(j.sendBytes, j.recvBytes)), Peer: recorder.NoPeer,
	}, j.descriptor.Label, now)
}

// beginMessage records the start of a send or a receive. peer is a rank of the
// world, or backend.Any.
func (c *comm) beginMessage(name string, peer, tag, bytes int, now time.Time) recorder.Ticket {
	return c.epoch.rank.recorder.Begin(&recorder.Event{
		Kind: recorder.Message, Name: name, Epoch: c.epoch.Number, Comm: c.id, Number: int64(tag),
		Size: int32(len(c.members)), Bytes: int64(bytes), Peer: int32(peer),
	}, "", now)
}

// Record implements backend.Comm.
func (c *comm) Record(n recorder.Note) {
	c.epoch.record(recorder.Event{Kind: n.Kind, Number: n.Steps, Failed: n.Failed, Peer: recorder.NoPeer}, n.Elapsed)
}

func (e *epoch) record(event recorder.Event, elapsed time.Duration) {
	event.Epoch, event.Size = e.Number, int32(len(e.Members))
	e.rank.recorder.Add(event, elapsed)
}

// recordEntry records the wait for the epoch, which began at since.
func (e *epoch) recordEntry(first bool, since time.Time) {
	name := "reform"
	if first {
		name = "join"
	}
	e.rank.recorder.BeginEpoch(len(e.Members))
	e.record(recorder.Event{Kind: recorder.Membership, Name: name, Peer: recorder.NoPeer}, time.Since(since))
}

// A failureRecord logs and stores an epoch's record once.
type failureRecord struct {
	once sync.Once
	done chan struct{}
}

// recordFailure logs the last calls, writes the record if RecordDir is set, and
// waits for both. Calls that return the failure wait here too, since many
// programs exit on their first error.
func (e *epoch) recordFailure(cause *fault.Error) {
	if errors.Is(cause, fault.ErrClosed) {
		return
	}
	r, f := e.rank, &e.failureRecord
	f.once.Do(func() {
		f.done = make(chan struct{})
		text := cause.Class.Error() + ": " + cause.Detail
		e.record(recorder.Event{
			Kind: recorder.Membership, Name: "failure", Detail: strings.Clone(text[:min(len(text), maxCause)]),
			Peer: int32(cause.Rank), Failed: true,
		}, 0)
		finish := sync.OnceFunc(func() { close(f.done) })
		limit := time.AfterFunc(recordWait, finish)
		go func() {
			defer limit.Stop()
			defer finish()
			r.logLastCalls(e.Number)
			if dir := r.cfg.RecordDir; dir != "" {
				if err := r.writeRecord(dir); err != nil {
					r.cfg.Logger.Error("could not write the record to RANKMESH_RECORD_DIR", "error", err)
				}
			}
		}()
	})
	<-f.done
}

func (r *localRank) logLastCalls(epoch int64) {
	var calls []string
	for _, e := range r.recorder.Snapshot(8 * loggedCalls).Events { // steps and the like lie between them
		if e.Kind == recorder.Collective || e.Kind == recorder.Message {
			calls = append(calls, e.String())
		}
	}
	if len(calls) > 0 {
		r.cfg.Logger.Warn("this rank's last calls", "epoch", epoch, "calls", strings.Join(calls[max(0, len(calls)-loggedCalls):], "; "))
	}
}

// writeRecord replaces the rank's one file, so that failures cannot fill a disk.
func (r *localRank) writeRecord(dir string) error {
	text, err := protojson.Marshal(r.recordView(recorder.Capacity))
	if err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o770); err != nil {
		return err
	}
	path := filepath.Join(dir, url.PathEscape(r.cfg.Job+"."+r.cfg.Name)+".record.json")
	temp := fmt.Sprintf("%s.%x", path, r.self.Incarnation)
	defer os.Remove(temp)
	if err := os.WriteFile(temp, text, 0o660); err != nil {
		return err
	}
	return os.Rename(temp, path)
}
