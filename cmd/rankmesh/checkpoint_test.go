package main

import (
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rankmesh/rankmesh/internal/checkpoint"
)

// writeCheckpoint writes the format of docs/checkpoints.md.
func writeCheckpoint(t *testing.T, dir string, step byte, state string) string {
	t.Helper()
	body := append([]byte("RMESHCKP\x01\x00\x00\x00"), step, 0, 0, 0, 0, 0, 0, 0)
	body = append(body, state...)
	sum := sha256.Sum256(body)
	path := filepath.Join(dir, fmt.Sprintf("step-%012d.ckpt", step))
	if err := os.WriteFile(path, append(body, sum[:]...), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func checkpointExpecter(t *testing.T) func(line string, wantStatus int, wantOut, inStderr string) {
	return func(line string, wantStatus int, wantOut, inStderr string) {
		t.Helper()
		status, stdout, stderr := executeLine(t, strings.Fields("checkpoint "+line)...)
		if status != wantStatus || stdout != wantOut || !strings.Contains(stderr, inStderr) {
			t.Errorf("%s: got %d, %q, %q; want %d, %q, %q", line, status, stdout, stderr, wantStatus, wantOut, inStderr)
		}
	}
}

func TestCheckpointWithShardsAndARecord(t *testing.T) {
	path := t.TempDir()
	t.Setenv("RANKMESH_CHECKPOINT_DIR", path)
	dir, expect := checkpoint.Inspect(path), checkpointExpecter(t)
	for part, history := range map[int]uint64{checkpoint.Common: 1, 0: 1, 1: 1, 2: 9} {
		err := dir.Store(t.Context(), checkpoint.File{Step: 5, Part: part, Shards: 4, History: history}, checkpoint.Record{Rank: "train\n0"},
			func(w io.Writer) error {
				_, err := fmt.Fprint(w, "part ", part)
				return err
			})
		if err != nil {
			t.Fatal(err)
		}
	}
	if _, list, _ := executeLine(t, "checkpoint", "list"); !strings.Contains(list, `2/4     rank "train\n0"`) || !strings.Contains(list, "5     297") {
		t.Errorf("the list is\n%s", list)
	}
	expect("verify", 0, "step 5: ok, with 2 of its 4 shards\n", "")
	expect("extract", 0, "part -1", "--shard takes one of the state's 4")
	expect("extract --shard 0", 0, "part 0", "step 5")
	expect("extract "+dir.PartPath(5, 1), 0, "part 1", "step 5")
	expect("extract --shard 2", 1, "", "another run")
	expect("extract --shard 3", 1, "", "no shard 3 here")
	expect("extract --shard -1", 2, "", "--shard")
	expect("extract --out "+dir.PartPath(5, 1), 2, "", "the checkpoint itself")
	if err := os.Truncate(dir.PartPath(5, 1), 70); err != nil {
		t.Fatal(err)
	}
	if status, stdout, _ := executeLine(t, "checkpoint", "verify"); status != 1 || !strings.Contains(stdout, "shard-00001") {
		t.Errorf("verify: status %d, %q", status, stdout)
	}
}

func TestCheckpoint(t *testing.T) {
	dir, out := t.TempDir(), filepath.Join(t.TempDir(), "state.bin")
	older, newest := writeCheckpoint(t, dir, 9, "older"), writeCheckpoint(t, dir, 10, "new\x00\r\n")
	t.Setenv("RANKMESH_CHECKPOINT_DIR", dir)
	expect := checkpointExpecter(t)

	_, list, _ := executeLine(t, "checkpoint", "list")
	if lines := strings.Split(list, "\n"); len(lines) != 4 || !strings.HasPrefix(lines[1], "10    58") || !strings.HasPrefix(lines[2], "9     57") {
		t.Errorf("the list is\n%s", list)
	}
	expect("verify", 0, "step 10: ok\nstep 9: ok\n", "")
	expect("extract", 0, "new\x00\r\n", fmt.Sprintf("step 10: 6 bytes, SHA-256 %x", sha256.Sum256([]byte("new\x00\r\n"))))
	expect("extract --step 9 "+dir+"/", 0, "older", "step 9")
	expect("extract "+older, 0, "older", "step 9")
	expect("extract --step 9 --out "+out, 0, "", "step 9")
	expect("extract --step 0", 1, "", "only of [10 9]")
	expect("extract --out "+newest, 2, "", "the checkpoint itself")
	expect("list "+t.TempDir(), 1, "", "no checkpoint at")
	expect("list "+dir+"/absent", 1, "", "absent")
	expect("", 2, "", "list, verify or extract")
	expect("show", 2, "", "unknown command")

	if err := os.Truncate(newest, 55); err != nil {
		t.Fatal(err)
	}
	expect("extract --out "+out, 1, "", "torn or corrupt; --step chooses")
	if text, err := os.ReadFile(out); string(text) != "older" {
		t.Errorf("the output file holds %q (%v)", text, err)
	}
	if status, stdout, _ := executeLine(t, "checkpoint", "verify"); status != 1 || !strings.Contains(stdout, "corrupt\nstep 9: ok") {
		t.Errorf("verify: status %d, %q", status, stdout)
	}
	if files, err := os.ReadDir(dir); len(files) != 2 {
		t.Errorf("the directory holds %v (%v)", files, err)
	}
	t.Setenv("RANKMESH_CHECKPOINT_DIR", "")
	expect("list", 2, "", "RANKMESH_CHECKPOINT_DIR")
}
