package checkpoint

import (
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"time"
)

// A Record says who wrote a checkpoint, and when. It lies beside the common
// part, whose format it leaves alone.
type Record struct {
	Job     string    `json:"job,omitempty"`
	Rank    string    `json:"rank"`
	Host    string    `json:"host"`
	Program string    `json:"program"`
	Ranks   int       `json:"ranks"`
	Time    time.Time `json:"time"`
	History uint64    `json:"history,string"`
	// SHA256 ties the record to its file, which a writer that keeps no records
	// may have replaced.
	SHA256 string `json:"sha256"`
}

func (d *Dir) recordPath(step int64) string {
	return strings.TrimSuffix(d.Path(step), ".ckpt") + ".json"
}

// Record returns a checkpoint's record, or false if it has none that fits.
func (d *Dir) Record(step int64) (Record, bool) {
	var r Record
	text, err := os.ReadFile(d.recordPath(step))
	if err != nil || json.Unmarshal(text, &r) != nil {
		return r, false
	}
	fr, err := d.frame(step, Common)
	return r, err == nil && r.SHA256 == hex.EncodeToString(fr.sum)
}

// String describes the writer.
func (r Record) String() string {
	of := ""
	if r.Job != "" {
		of = fmt.Sprintf(" of job %q", r.Job)
	}
	return fmt.Sprintf("rank %q%s, one of %d, running %q on %q", r.Rank, of, r.Ranks, r.Program, r.Host)
}

func (d *Dir) writeRecord(f File, r Record, sum []byte) error {
	r.Time, r.History, r.SHA256 = time.Now().UTC().Truncate(time.Millisecond), f.History, hex.EncodeToString(sum)
	return d.place(
		func(w io.Writer) error { return json.NewEncoder(w).Encode(r) },
		func(temp string) error { return rename(temp, d.recordPath(f.Step)) })
}
