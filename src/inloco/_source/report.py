"""The function through which GPU kernels record a failure in a run's status words."""

from inloco._artifact.checks import REPORT_DETAILS

_DETAILS = ", ".join(f"i64 detail{number}" for number in range(REPORT_DETAILS))
_STORE_DETAILS = " ".join(f"status[{4 + number}] = detail{number};" for number in range(REPORT_DETAILS))
# The rules are those of `_llvm/report.py`. Threads that run in lockstep cannot wait for each other, so the
# holder of the lock finishes within one turn of the loop, and only a fresh look at the status ends the loop.
REPORT = f"""
FUNCTION bool report_matters(volatile GLOBAL i64 *status, i64 site, i64 index, i64 seen) {{
    const i64 old_site = status[0];
    FENCE();
    if (old_site != site) return (u64)(site - 1) < (u64)(old_site - 1);
    return index < status[1] || (seen & ~status[2]) != 0;
}}
COLD void report(GLOBAL char *words, i64 site, i64 index, i64 seen, {_DETAILS}) {{
    volatile GLOBAL i64 *status = (volatile GLOBAL i64 *)words;
    GLOBAL u32 *lock = (GLOBAL u32 *)(words + 24);
    while (report_matters(status, site, index, seen)) {{
        if (EXCHANGE(lock, 1u) == 0) {{
            FENCE();
            if (report_matters(status, site, index, seen)) {{
                const bool is_earlier = status[0] != site;
                status[2] = is_earlier ? seen : status[2] | seen;
                if (is_earlier || index < status[1]) {{
                    status[1] = index;
                    {_STORE_DETAILS}
                    FENCE();
                    status[0] = site;
                }}
            }}
            FENCE();
            EXCHANGE(lock, 0u);
        }}
    }}
}}"""
