package sharedmem

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func pair(t *testing.T) (a, b *Doorbell) {
	a, far, err := DoorbellPair()
	must(t, err)
	b, err = OpenDoorbell(far)
	must(t, err)
	t.Cleanup(func() { a.Close(); b.Close() })
	return a, b
}

func TestARegionCrossesASocket(t *testing.T) {
	a, b := pair(t)
	page := os.Getpagesize()
	made, err := Create("test", 2*page)
	must(t, err)
	defer made.Close()
	_, err = Send(a.conn, []byte("hello"), made.File(), made.File(), made.File())
	must(t, err)
	data := make([]byte, 16)
	n, files, err := Receive(b.conn, data, 1)
	if err != nil || string(data[:n]) != "hello" || len(files) != 1 {
		t.Fatalf("received %q and %d files: %v", data[:n], len(files), err)
	}
	opened, err := Open(files[0], 2*page)
	must(t, err)
	defer opened.Close()

	Word(made.Bytes(), 8).Store(7)
	Word(made.Bytes(), page).Store(9)
	must(t, made.Discard(page, page))
	if kept, discarded := Word(opened.Bytes(), 8).Load(), Word(opened.Bytes(), page).Load(); kept != 7 || discarded != 0 {
		t.Errorf("the other mapping has %d and %d, want 7 and 0", kept, discarded)
	}
	if made.File().Truncate(0) == nil {
		t.Error("the region could be shrunk")
	}
}

func TestOpenRefusesFilesThatCouldRaiseSIGBUS(t *testing.T) {
	plain, err := os.Create(filepath.Join(t.TempDir(), "plain"))
	must(t, err)
	fd, err := unix.MemfdCreate("unsealed", unix.MFD_ALLOW_SEALING)
	must(t, err)
	unsealed := os.NewFile(uintptr(fd), "unsealed")
	must(t, errors.Join(plain.Truncate(1<<20), unsealed.Truncate(1<<20)))
	short, err := Create("short", 1<<16)
	must(t, err)
	defer short.Close()
	for file, want := range map[*os.File]string{plain: "not sealed", unsealed: "not sealed", short.File(): "has 65536 bytes"} {
		if _, err := Open(file, 1<<20); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", file.Name(), err, want)
		}
	}
}

func TestADoorbellNeverBlocksAndReportsTheOtherEndsClose(t *testing.T) {
	a, b := pair(t)
	for range 10000 { // far more than the socket holds
		a.Ring()
	}
	must(t, b.Wait())
	must(t, a.Close())
	a.Ring()
	var err error
	for err == nil {
		err = b.Wait()
	}
	if !errors.Is(err, io.EOF) {
		t.Errorf("got %v, want EOF", err)
	}
}
