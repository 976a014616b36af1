package checkpoint

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
)

const fixtureState = "the state after 42 steps\n"

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func saveFixture(w io.Writer) error {
	_, err := io.WriteString(w, fixtureState)
	return err
}

func open(t *testing.T, path string) *Dir { return must(Open(t.Context(), path)) }

// write stores and prunes, in a history of its own.
func write(d *Dir, step int64, save func(io.Writer) error) error {
	err := d.Store(context.Background(), File{Step: step, Part: Common, History: rand.Uint64()}, Record{Rank: "writer"}, save)
	d.Prune(step, -1)
	return err
}

// The fixture was made from the documented format, not by this package.
func TestFixture(t *testing.T) {
	fixtures := &Dir{path: "testdata"}
	var state []byte
	err := fixtures.Read(42, func(r io.Reader) (err error) {
		state, err = io.ReadAll(r)
		return err
	})
	if err != nil || string(state) != fixtureState {
		t.Errorf("read %q, %v", state, err)
	}
	d := open(t, t.TempDir())
	if err := write(d, 42, saveFixture); err != nil || !bytes.Equal(must(os.ReadFile(d.Path(42))), must(os.ReadFile(fixtures.Path(42)))) {
		t.Errorf("wrote something else: %v", err)
	}
}

func TestAnyDamageIsNamedBeforeLoading(t *testing.T) {
	d, sound := open(t, t.TempDir()), must(os.ReadFile("testdata/"+fileName(42, Common)))
	read := func(step int64, data []byte) error {
		if err := os.WriteFile(d.Path(step), data, 0o600); err != nil {
			t.Fatal(err)
		}
		err := d.Read(step, func(io.Reader) error { return nil })
		if err == nil || !strings.Contains(err.Error(), d.Path(step)) {
			t.Fatalf("%q: got %v", data, err)
		}
		return err
	}
	damaged := [][]byte{append(slices.Clone(sound), 0)}
	for i := range sound {
		flipped := slices.Clone(sound)
		flipped[i] ^= 1
		damaged = append(damaged, flipped, sound[:i])
	}
	for _, data := range damaged {
		if err := read(42, data); !errors.Is(err, ErrDamaged) {
			t.Errorf("damage was taken for something else: %v", err)
		}
	}
	if err := read(43, sound); !strings.Contains(err.Error(), "holds step 42") {
		t.Errorf("a renamed file: %v", err)
	}
	newer := slices.Clone(sound[:len(sound)-sha256.Size])
	newer[len(magic)] = shardedVersion + 1
	sum := sha256.Sum256(newer)
	if err := read(42, append(newer, sum[:]...)); !errors.Is(err, ErrNewer) {
		t.Errorf("a newer format: %v", err)
	}
}

func TestFailedWriteKeepsTheOldFile(t *testing.T) {
	d := open(t, t.TempDir())
	if err := write(d, 1, saveFixture); err != nil {
		t.Fatal(err)
	}
	err := write(d, 1, func(w io.Writer) error { return errors.Join(saveFixture(w), io.ErrShortWrite) })
	if files := must(os.ReadDir(d.path)); !errors.Is(err, io.ErrShortWrite) || d.Read(1, nil) != nil || len(files) != 3 {
		t.Errorf("got %v, and the files %v", err, files)
	}
}

func TestPruningCountsBackFromTheWrittenStep(t *testing.T) {
	d := open(t, t.TempDir())
	for _, step := range []int64{100, 101, 102, 1, 2, 3, 4} {
		if err := write(d, step, saveFixture); err != nil {
			t.Fatal(err)
		}
	}
	if steps := must(d.Steps()); !slices.Equal(steps, []int64{102, 101, 100, 4, 3, 2}) {
		t.Errorf("it kept %v", steps)
	}
}

func TestIDFollowsTheDirectory(t *testing.T) {
	d := open(t, t.TempDir())
	if d.ID() != open(t, d.path).ID() || d.ID() == open(t, t.TempDir()).ID() {
		t.Error("IDs do not tell shared directories from separate ones")
	}
}
