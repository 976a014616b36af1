package cpuquota

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/prometheus/procfs"
)

func TestAQuotaIsFoundOnTheCgroupOrAnyAboveIt(t *testing.T) {
	const own = "/kubepods/pod/container"
	for _, v := range []struct {
		fs, file, none, some string
		options              map[string]string
		group                procfs.Cgroup
	}{
		{"cgroup2", "cpu.max", "max 100000\n", "50000 100000\n", nil, procfs.Cgroup{Path: own}},
		{"cgroup", "cpu.cfs_quota_us", "-1\n", "50000\n", map[string]string{"cpu": "", "cpuacct": ""},
			procfs.Cgroup{HierarchyID: 3, Controllers: []string{"cpu", "cpuacct"}, Path: own}},
	} {
		for _, c := range []struct {
			root, limited string // the cgroup that is mounted, and the one with a quota
			want          bool
		}{
			{"/", own, true},
			{"/", "/kubepods/pod", true},
			{"/", "/", true},
			{"/", "/kubepods/other", false},
			{"/", own + "/child", false},
			{own, own, true},
			{"/kubepods", "/kubepods/pod", true},
			{"/kubepods/pod", "/kubepods", false}, // out of sight
			{"/kubepods/other", "/kubepods/other", false},
		} {
			tree := t.TempDir()
			for _, group := range []string{"/", "/kubepods", "/kubepods/other", "/kubepods/pod", own, own + "/child"} {
				setting := v.none
				if group == c.limited {
					setting = v.some
				}
				if err := os.MkdirAll(filepath.Join(tree, group), 0o700); err != nil {
					t.Fatal(err)
				} else if err := os.WriteFile(filepath.Join(tree, group, v.file), []byte(setting), 0o600); err != nil {
					t.Fatal(err)
				}
			}
			groups := []procfs.Cgroup{{HierarchyID: 4, Controllers: []string{"memory"}, Path: "/kubepods/other"}, v.group}
			mounts := []*procfs.MountInfo{
				{FSType: "ext4", Root: "/", MountPoint: tree},
				{FSType: v.fs, SuperOptions: v.options, Root: c.root, MountPoint: filepath.Join(tree, c.root)},
			}
			if got := hasQuota(groups, mounts); got != c.want {
				t.Errorf("%s with %s mounted and a quota on %s: got %t", v.fs, c.root, c.limited, got)
			}
		}
	}
}
